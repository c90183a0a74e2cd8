//! Packed addresses and keys are taken only as they were packed, and any `ucx.conf` gives settings that can be printed.

use std::ptr::NonNull;

use selvedge_base::settings::Settings;
use selvedge_domain::RemoteKey;
use selvedge_test_kit::{Harness, Input, noises};
use selvedge_worker::Address;

use crate::config::Config;
use crate::config::alias::{ALIASES, Alias};
use crate::packed::{self, Form};
use crate::rkey::KEY;
use crate::worker::{ADDRESS, unpack_address};

pub const ADDRESSES: Harness = Harness { run: read_address, samples: addresses };
pub const KEYS: Harness = Harness { run: read_key, samples: noises };
pub const FILE: Harness = Harness { run: read_file, samples: files };

fn pack<const N: usize>(form: &Form<N>, body: &[u8; N]) -> Vec<u8> {
    let packed = form.pack(body).unwrap();
    // SAFETY: the form has this size, and is released once it is copied.
    unsafe {
        let bytes = std::slice::from_raw_parts(packed.cast::<u8>(), form.size()).to_vec();
        packed::release(packed);
        bytes
    }
}

/// Packs `body`, changes a byte or none, and unpacks it.
fn check_form<const N: usize>(form: &Form<N>, body: &[u8; N], input: &mut Input) {
    let (mut bytes, at, flip) = (pack(form, body), input.below(form.size()), input.byte());
    bytes[at] ^= flip;
    if flip != 0 && at < form.mark.len() {
        // Another library's form may be this short, and a sanitizer sees a read beyond it.
        bytes = bytes[..=at].into();
    }
    // SAFETY: it is whole, or ends with a byte that differs from the mark.
    match unsafe { form.unpack(NonNull::from(&bytes[..]).cast()) } {
        Ok(taken) => assert!(pack(form, &taken) == bytes && (flip != 0 || taken == *body)),
        Err(_) => assert_ne!(flip, 0),
    }
}

fn addresses() -> Vec<Vec<u8>> {
    vec!["10.0.0.1:7".parse::<Address>().unwrap().to_bytes().into()]
}

fn read_address(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let body = input.array();
    check_form(&ADDRESS, &body, input);
    // SAFETY: it is a packed address.
    assert_eq!(unsafe { unpack_address(pack(&ADDRESS, &body).as_ptr()) }.ok(), Address::from_bytes(&body).ok());
}

/// A key is never mapped, since that would call whichever process it names.
fn read_key(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let body = input.array();
    check_form(&KEY, &body, input);
    let key = RemoteKey::from_bytes(body);
    assert_eq!(key.to_bytes(), body);
    let address = input.near(&[key.start, key.start.wrapping_add(key.len), 0]);
    let len = input.near(&[0, 8, key.len]);
    let offset = address.wrapping_sub(key.start);
    let is_inside = u128::from(offset) + u128::from(len) <= key.len.into();
    assert_eq!(key.offset(address, len as usize), is_inside.then_some(offset as usize));
}

fn files() -> Vec<Vec<u8>> {
    let others = [
        "# a\r\nUCX_TLS = ^sm,\\rc_x ; b\n[Grace]\nCPU model=Grace\nUCX_IB_SL=1\n[all]\nUCX_TCP_TX_SEG_SIZE: '8k'",
        "UCX_NET_DEVICES=^mlx5_[0-2]:1,eth0\nUCX_RNDV_THRESH=intra:1k,inter:-1\nUCX_TCP_PORT_RANGE=0",
    ];
    let line = |alias: &Alias| format!("{}={}", alias.name, alias.show(&Settings::default(), None));
    ALIASES.iter().map(line).chain(others.map(String::from)).map(String::into_bytes).collect()
}

fn read_file(bytes: &[u8]) {
    let (text, mut last) = (String::from_utf8_lossy(bytes), 0);
    let pairs = crate::config::file::parse(&text, |line| assert!(std::mem::replace(&mut last, line) < line));
    let mut config = Config { settings: Settings::default(), given: Default::default() };
    for (name, value) in pairs {
        assert!(text.contains(&name) && text.contains(&value));
        let before = config.settings.clone();
        if !matches!(config.set(&name, &value), Ok(true)) {
            assert_eq!(config.settings, before, "{name} was ignored, and changed a setting");
        }
    }
    for line in config.lines() {
        assert!(!line.name.contains('\n') && !line.value.contains('\n'), "callers take each line for one setting");
    }
}

#[test]
fn seeded_inputs() {
    ADDRESSES.check(2000);
    KEYS.check(2000);
    FILE.check(2000);
}
