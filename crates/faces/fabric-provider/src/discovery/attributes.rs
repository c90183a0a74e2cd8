//! The attributes that we offer for a set of hints (`fi_getinfo(3)`, `fi_endpoint(3)`, `fi_domain(3)`).
//!
//! A hint of zero takes our default. Any other is met or declined, and a refusal names it.

use crate::abi::*;
use selvedge_domain::Kind;

use crate::discovery::Info;
use crate::discovery::limits::{self, *};

/// Why we make no offer: the hint that we cannot meet.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Declined(pub(crate) String);

pub(crate) type Offered<T> = Result<T, Declined>;

/// These change what a caller sees, or make it take a slower road, so even a caller without hints must ask for them.
const ONLY_ON_REQUEST: u64 =
    FI_SOURCE_ERR | FI_AV_USER_ID | FI_NAMED_RX_CTX | FI_TAGGED_DIRECTED_RECV | FI_TAGGED_MULTI_RECV;
/// These cost time. They are listed when there are no hints, and otherwise given only on request.
const COSTLY: u64 = FI_TRIGGER | FI_SOURCE | FI_RMA_EVENT | FI_HMEM;
const MESSAGE_MODIFIERS: u64 = FI_SEND | FI_RECV;
const MEMORY_MODIFIERS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// Every order in which operations start. Bytes within one transfer land in no fixed order.
const MSG_ORDER: u64 = FI_ORDER_STRICT | 0xFF << FI_ORDER_RMA_RAR.trailing_zeros();
/// `fi_endpoint(3)`: sixty-four fields of one bit, so that any mask works.
const ANY_TAG_FORMAT: u64 = 0xAAAA_AAAA_AAAA_AAAA;
const USUAL_COUNT: usize = 1024;

/// Checks the attributes with which a caller opens a domain or an endpoint. The log names what is wrong.
pub fn check(info: &Info, api_version: u32) -> selvedge_base::error::Result<()> {
    let endpoint_type = if info.ep.r#type == FI_EP_UNSPEC { FI_EP_RDM } else { info.ep.r#type };
    offer(Some(info), endpoint_type, api_version).map(drop).map_err(|declined| {
        tracing::warn!("the fi_info cannot be used: {declined}");
        selvedge_base::error::Error::Invalid("the fi_info asks for something that fi_getinfo does not offer")
    })
}

/// Everything but the names, the protocol and the addresses.
pub(crate) fn offer(hints: Option<&Info>, endpoint_type: u32, api_version: u32) -> Offered<Info> {
    if limits::caps(endpoint_type) == 0 {
        return Err(Declined(format!("ep_attr->type {endpoint_type} is not RDM, MSG or DGRAM")));
    }
    let blank = Info::default();
    let mut caps = capabilities(hints.unwrap_or(&blank), endpoint_type)?;
    if hints.is_none() {
        caps |= if Kind::any_available() { COSTLY } else { COSTLY & !FI_HMEM };
        caps &= if api_version == 0 { !crate::discovery::survey::withheld() } else { !0 };
    }
    let usual_progress = if hints.is_some() { FI_PROGRESS_MANUAL } else { FI_PROGRESS_AUTO };
    let hints = hints.unwrap_or(&blank);
    Ok(Info {
        caps,
        handle: hints.handle,
        tx: transmit(&hints.tx, caps)?,
        rx: receive(&hints.rx, caps)?,
        ep: endpoint(&hints.ep, endpoint_type)?,
        ep_key: hints.ep_key.clone(),
        domain: domain(hints, caps, usual_progress, api_version)?,
        domain_key: hints.domain_key.clone(),
        fabric: fi_fabric_attr { fabric: hints.fabric.fabric, prov_version: VERSION, api_version, ..blank.fabric },
        ..Info::default()
    })
}

fn capabilities(hints: &Info, endpoint_type: u32) -> Offered<u64> {
    let have = limits::caps(endpoint_type);
    let asked = subset("caps", hints.caps, have)?
        | subset("tx_attr->caps", hints.tx.caps, have)?
        | subset("rx_attr->caps", hints.rx.caps, have)?
        | subset("domain_attr->caps", hints.domain.caps, have)?;
    if asked & FI_HMEM != 0 && !Kind::any_available() {
        return Err(Declined("caps has FI_HMEM, and no GPU driver was found".into()));
    }
    if hints.caps == 0 {
        return Ok(asked | have & !(ONLY_ON_REQUEST | COSTLY));
    }
    let caps = with_implied(asked);
    let receives = if caps & FI_RECV != 0 { FI_MULTI_RECV } else { 0 };
    Ok(caps | receives | FI_FENCE | FI_LOCAL_COMM | FI_REMOTE_COMM)
}

/// No family of calls means all of them, and a family with none of its modifiers has them all.
fn with_implied(mut caps: u64) -> u64 {
    if caps & OPERATIONS == 0 {
        caps |= OPERATIONS;
    }
    for (family, modifiers) in [(FI_MSG | FI_TAGGED, MESSAGE_MODIFIERS), (FI_RMA | FI_ATOMIC, MEMORY_MODIFIERS)] {
        if caps & family != 0 && caps & modifiers == 0 {
            caps |= modifiers;
        }
    }
    caps
}

/// A context has its share of the endpoint's capabilities, unless its own hint narrows them.
fn context_caps(hint: u64, caps: u64, share: u64) -> u64 {
    caps & share & if hint == 0 { !0 } else { with_implied(hint) }
}

fn transmit(hints: &fi_tx_attr, caps: u64) -> Offered<fi_tx_attr> {
    subset("tx_attr->msg_order", hints.msg_order, MSG_ORDER)?;
    Ok(fi_tx_attr {
        caps: context_caps(hints.caps, caps, TX_CAPS),
        mode: 0,
        op_flags: subset("tx_attr->op_flags", hints.op_flags, TX_OP_FLAGS)?,
        msg_order: MSG_ORDER,
        comp_order: subset("tx_attr->comp_order", hints.comp_order, 0)?,
        inject_size: fixed("tx_attr->inject_size", hints.inject_size, INJECT_SIZE)?,
        size: raised("tx_attr->size", hints.size, QUEUE_SIZE, MAX_QUEUE_SIZE)?,
        iov_limit: fixed("tx_attr->iov_limit", hints.iov_limit, IOV_LIMIT)?,
        rma_iov_limit: fixed("tx_attr->rma_iov_limit", hints.rma_iov_limit, RMA_IOV_LIMIT)?,
        tclass: traffic_class("tx_attr->tclass", hints.tclass)?,
    })
}

fn receive(hints: &fi_rx_attr, caps: u64) -> Offered<fi_rx_attr> {
    subset("rx_attr->msg_order", hints.msg_order, MSG_ORDER)?;
    Ok(fi_rx_attr {
        caps: context_caps(hints.caps, caps, RX_CAPS),
        mode: 0,
        op_flags: subset("rx_attr->op_flags", hints.op_flags, RX_OP_FLAGS)?,
        msg_order: MSG_ORDER,
        comp_order: subset("rx_attr->comp_order", hints.comp_order, 0)?,
        // The man page calls it a hint that a provider may adjust or ignore. Our budget is a setting.
        total_buffered_recv: 0,
        size: raised("rx_attr->size", hints.size, QUEUE_SIZE, MAX_QUEUE_SIZE)?,
        iov_limit: fixed("rx_attr->iov_limit", hints.iov_limit, IOV_LIMIT)?,
    })
}

fn endpoint(hints: &fi_ep_attr, endpoint_type: u32) -> Offered<fi_ep_attr> {
    let longest = max_msg_size(endpoint_type);
    let contexts = |name, hint| if hint == FI_SHARED_CONTEXT { Ok(hint) } else { raised(name, hint, 1, MAX_CONTEXTS) };
    Ok(fi_ep_attr {
        r#type: endpoint_type,
        protocol_version: fixed("ep_attr->protocol_version", hints.protocol_version, selvedge_wire::VERSION.into())?,
        max_msg_size: fixed("ep_attr->max_msg_size", hints.max_msg_size, longest)?,
        max_order_raw_size: fixed("ep_attr->max_order_raw_size", hints.max_order_raw_size, longest)?,
        max_order_war_size: fixed("ep_attr->max_order_war_size", hints.max_order_war_size, MAX_ORDER_WAR_SIZE)?,
        max_order_waw_size: fixed("ep_attr->max_order_waw_size", hints.max_order_waw_size, longest)?,
        mem_tag_format: if hints.mem_tag_format == 0 { ANY_TAG_FORMAT } else { hints.mem_tag_format },
        tx_ctx_cnt: contexts("ep_attr->tx_ctx_cnt", hints.tx_ctx_cnt)?,
        rx_ctx_cnt: contexts("ep_attr->rx_ctx_cnt", hints.rx_ctx_cnt)?,
        auth_key_size: raised("ep_attr->auth_key_size", hints.auth_key_size, 0, MAX_AUTH_KEY_SIZE)?,
        ..fi_ep_attr::default()
    })
}

fn domain(all: &Info, caps: u64, usual_progress: u32, api_version: u32) -> Offered<fi_domain_attr> {
    let hints = &all.domain;
    // Callers switch to scalable endpoints and shared contexts when they see them, so those who ask are the ones told.
    let counts = [all.ep.tx_ctx_cnt, all.ep.rx_ctx_cnt, hints.max_ep_tx_ctx, hints.max_ep_rx_ctx];
    let scalable = caps & FI_NAMED_RX_CTX != 0 || counts.iter().any(|count| (2..FI_SHARED_CONTEXT).contains(count));
    let contexts = if scalable { MAX_CONTEXTS } else { 1 };
    let sharers =
        |name, hint, count| fixed(name, hint, if hint > 0 || count == FI_SHARED_CONTEXT { MAX_OBJECTS } else { 0 });
    let objects = |name, hint| raised(name, hint, USUAL_COUNT, MAX_OBJECTS);
    Ok(fi_domain_attr {
        domain: hints.domain,
        threading: choice("domain_attr->threading", hints.threading, FI_THREAD_SAFE, THREADING_MODELS)?,
        control_progress: choice(
            "domain_attr->control_progress",
            hints.control_progress,
            FI_PROGRESS_AUTO,
            PROGRESS_MODELS,
        )?,
        data_progress: choice("domain_attr->data_progress", hints.data_progress, usual_progress, PROGRESS_MODELS)?,
        resource_mgmt: choice("domain_attr->resource_mgmt", hints.resource_mgmt, FI_RM_ENABLED, RESOURCE_MODELS)?,
        av_type: choice("domain_attr->av_type", hints.av_type, FI_AV_UNSPEC, AV_TYPES)?,
        mr_mode: registration_mode(hints.mr_mode, caps, api_version),
        mr_key_size: fixed("domain_attr->mr_key_size", hints.mr_key_size, MR_KEY_SIZE)?,
        cq_data_size: fixed("domain_attr->cq_data_size", hints.cq_data_size, CQ_DATA_SIZE)?,
        cq_cnt: objects("domain_attr->cq_cnt", hints.cq_cnt)?,
        ep_cnt: fixed("domain_attr->ep_cnt", hints.ep_cnt, MAX_OBJECTS)?,
        tx_ctx_cnt: objects("domain_attr->tx_ctx_cnt", hints.tx_ctx_cnt)?,
        rx_ctx_cnt: objects("domain_attr->rx_ctx_cnt", hints.rx_ctx_cnt)?,
        max_ep_tx_ctx: fixed("domain_attr->max_ep_tx_ctx", hints.max_ep_tx_ctx, contexts)?,
        max_ep_rx_ctx: fixed("domain_attr->max_ep_rx_ctx", hints.max_ep_rx_ctx, contexts)?,
        max_ep_stx_ctx: sharers("domain_attr->max_ep_stx_ctx", hints.max_ep_stx_ctx, all.ep.tx_ctx_cnt)?,
        max_ep_srx_ctx: sharers("domain_attr->max_ep_srx_ctx", hints.max_ep_srx_ctx, all.ep.rx_ctx_cnt)?,
        cntr_cnt: objects("domain_attr->cntr_cnt", hints.cntr_cnt)?,
        mr_iov_limit: fixed("domain_attr->mr_iov_limit", hints.mr_iov_limit, MR_IOV_LIMIT)?,
        caps: caps & DOMAIN_CAPS,
        auth_key_size: raised("domain_attr->auth_key_size", hints.auth_key_size, 0, MAX_AUTH_KEY_SIZE)?,
        max_err_data: fixed("domain_attr->max_err_data", hints.max_err_data, MAX_ERR_DATA)?,
        mr_cnt: fixed("domain_attr->mr_cnt", hints.mr_cnt, MAX_OBJECTS)?,
        tclass: traffic_class("domain_attr->tclass", hints.tclass)?,
        max_ep_auth_key: fixed("domain_attr->max_ep_auth_key", hints.max_ep_auth_key, 1)?,
        max_group_id: fixed("domain_attr->max_group_id", hints.max_group_id, 0)?,
        max_cntr_value: u64::MAX,
        max_err_cntr_value: u64::MAX,
        ..fi_domain_attr::default()
    })
}

/// We need no mode. But `FI_MR_BASIC` and `FI_MR_SCALABLE` are choices, and before API 1.5 one of them was required.
fn registration_mode(hint: i32, caps: u64, version: u32) -> i32 {
    match hint {
        FI_MR_BASIC | FI_MR_SCALABLE => hint,
        _ if version < api_version(1, 5) => FI_MR_SCALABLE,
        // With descriptors, no pointer has to be looked up in the drivers.
        _ if caps & FI_HMEM != 0 => hint & FI_MR_HMEM,
        _ => 0,
    }
}

/// All traffic is treated alike. A named class is a wish, and the answer says that it has no effect.
fn traffic_class(name: &str, hint: u32) -> Offered<u32> {
    match hint {
        FI_TC_UNSPEC | FI_TC_BEST_EFFORT..=FI_TC_NETWORK_CTRL => Ok(FI_TC_UNSPEC),
        _ => Err(Declined(format!("{name} {hint:#x} asks for marked packets"))),
    }
}

/// The hint, if we have all its bits.
fn subset(name: &str, hint: u64, have: u64) -> Offered<u64> {
    match hint & !have {
        0 => Ok(hint),
        lacking if name.ends_with("caps") => {
            Err(Declined(format!("{name} has {}", crate::discovery::names::caps(lacking))))
        }
        lacking => Err(Declined(format!("{name} has the bits {lacking:#x}"))),
    }
}

/// The limit, if the hint is within it.
fn fixed<T: Ord + Copy + std::fmt::Display>(name: &str, hint: T, limit: T) -> Offered<T> {
    raised(name, hint, limit, limit)
}

/// The usual value, or a greater hint that is within the limit.
fn raised<T: Ord + Copy + std::fmt::Display>(name: &str, hint: T, usual: T, limit: T) -> Offered<T> {
    if hint <= limit { Ok(hint.max(usual)) } else { Err(Declined(format!("{name} {hint} is above {limit}"))) }
}

/// We have every member of these enumerations.
fn choice(name: &str, hint: u32, usual: u32, members: &[(&str, u32)]) -> Offered<u32> {
    match hint {
        0 => Ok(usual),
        _ if members.iter().any(|&(_, member)| member == hint) => Ok(hint),
        _ => Err(Declined(format!("{name} {hint} is unknown"))),
    }
}
