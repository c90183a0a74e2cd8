//! The functions that describe an object in text.

use std::ptr::NonNull;

use crate::abi::*;
use libc::FILE;
use selvedge_base::settings::{PREFIX, Path, Settings, format_size, parse_size};

use crate::config::{Config, Line};
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::export::Text;
use crate::fault::{Result, invalid};
use crate::memory::{MapParams, Memory};
use crate::place;
use crate::worker::Worker;

/// The caller's open `FILE`.
#[repr(transparent)]
struct Stream(NonNull<FILE>);

required!({ Stream });

impl Stream {
    fn line(&self, text: &str) {
        let line = format!("{text}\n");
        // SAFETY: the type's contract.
        unsafe { libc::fwrite(line.as_ptr().cast(), 1, line.len(), self.0.as_ptr()) };
    }

    fn section(&self, title: &str, lines: impl IntoIterator<Item = String>) {
        self.line(&format!("#\n# {title} (Selvedge {})\n#", env!("CARGO_PKG_VERSION")));
        lines.into_iter().for_each(|line| self.line(&format!("#   {line}")));
        self.line("#");
    }
}

/// The transports and devices that need no special hardware, in the form that Open MPI searches.
fn resources(settings: &Settings) -> impl Iterator<Item = String> {
    let mut interfaces: Vec<_> = selvedge_worker::interfaces(settings).into_iter().map(|it| it.name).collect();
    interfaces.sort();
    interfaces.dedup();
    let local = [Path::Loopback, Path::Shm].map(|path| (path, "memory".to_owned()));
    let all = local.into_iter().chain(interfaces.into_iter().map(|name| (Path::Tcp, name)));
    let allowed = all.filter(|(path, _)| settings.transports.contains(*path)).enumerate();
    allowed.map(|(at, (path, device))| format!("resource {at} : md 0 dev {at} flags -- {path}/{device}"))
}

/// Allocates memory as `spec`, such as "1m,cuda", says.
fn allocate(context: &Context, spec: &str) -> Result<Memory> {
    let (size, kind) = spec.split_once(',').unwrap_or((spec, "host"));
    let len = parse_size(size).map_err(|_| invalid("the size is not a number of bytes"))?;
    // SAFETY: the memory is allocated, at no fixed address.
    unsafe { Memory::map(context, &MapParams::allocation(len, place::named(kind)?)) }
}

exports! {
    fn ucp_config_print(config: &Config, stream: Stream, title: Option<Text>, print_flags: u32) {
        if print_flags & UCS_CONFIG_PRINT_HEADER != 0 {
            stream.line(&format!("#\n# {}\n#", title.map(Text::read).unwrap_or_default()));
        }
        let wanted = |flag| print_flags & flag != 0;
        for Line { name, value, ours } in config.lines().filter(|_| wanted(UCS_CONFIG_PRINT_CONFIG)) {
            match ours {
                _ if !wanted(UCS_CONFIG_PRINT_DOC) => {}
                Some(ours) => stream.line(&format!("\n# Stands for {PREFIX}{ours}.")),
                None => stream.line("\n# Has no effect."),
            }
            stream.line(&format!("{name}={value}"));
        }
        // Programs parse the plain form, and expect only UCX's names in it.
        for entry in config.settings.entries().filter(|_| wanted(UCS_CONFIG_PRINT_CONFIG) && wanted(UCS_CONFIG_PRINT_DOC)) {
            stream.line(&format!("\n# {}\n{}={}", entry.help, entry.name, entry.value));
        }
        Ok(())
    }

    fn ucp_context_print_info(context: &Context, stream: Stream) {
        stream.section(&format!("UCP context {}", context.name), resources(&context.settings));
        Ok(())
    }

    fn ucp_worker_print_info(worker: &Worker, stream: Stream) {
        let lines = [format!("address: {:?}", worker.address), format!("transports: {}", worker.settings.transports)];
        stream.section(&format!("UCP worker {}", worker.name), lines);
        Ok(())
    }

    fn ucp_ep_print_info(ep: &Endpoint, stream: Stream) {
        let _held = ep.worker().hold();
        let mut lines = Vec::new();
        match ep.peer_info()? {
            Some(info) => {
                let (transport, device) = ep.route(&info);
                lines.push(format!("peer: {:?}", info.address));
                lines.push(format!("transport: {}/{}", transport.to_string_lossy(), device.to_string_lossy()));
            }
            None => lines.push("not connected yet".to_owned()),
        }
        if let Some(limits) = ep.worker().engine.enter()?.peer_limits(ep.channel.peer) {
            lines.push(format!("inline up to: {}", format_size(limits.inline)));
            lines.push(format!("rendezvous from: {}", format_size(limits.rendezvous)));
        }
        lines.extend(ep.peer.failure.get().map(|error| format!("failed: {error}")));
        stream.section(&format!("UCP endpoint {}", ep.name()), lines);
        Ok(())
    }

    fn ucp_mem_print_info(mem_spec: Text, context: &Context, stream: Stream) {
        let spec = mem_spec.read();
        let line = match allocate(context, &spec) {
            Ok(memory) if memory.remote_key().exporter.is_some() => "allocated; local peers map it".to_owned(),
            Ok(_) => "allocated; peers reach it by messages".to_owned(),
            Err(fault) => format!("not allocated: {fault}"),
        };
        stream.section(&format!("UCP memory {spec}"), [line]);
        Ok(())
    }
}
