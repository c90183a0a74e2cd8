"""Puts known bugs into a copy of the tree, one at a time, and sees that a test catches each.

Arguments pick bugs by a word of their names.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "target" / "mutants"


@dataclass(frozen=True)
class Check:
    """Arguments of `cargo test`, and the flags that it needs."""

    arguments: str
    rustflags: str = ""


SIMULATOR = Check("-p selvedge-sim --test seeds first_seeds")
LOOM = Check("-p selvedge-transport -p selvedge-worker --lib loom", "--cfg loom")
REPLAY = Check("-p selvedge-wire --test properties")


def on_the_card(test: str) -> Check:
    return Check(f"-p selvedge-packet --test links -- {test}")


def on_fake_gpus(test: str) -> Check:
    return Check(f"-p selvedge-domain --test devices {test}")


@dataclass(frozen=True)
class Bug:
    name: str
    file: str
    right: str
    wrong: str
    check: Check = SIMULATOR


BUGS = [
    Bug(
        "the lengths of eager announcements overflow",
        "protocol/engine/src/receive/active.rs",
        "bytes.saturating_add(active.len + active.header_len as usize + Active::OVERHEAD)",
        "bytes + active.len + active.header_len as usize + Active::OVERHEAD",
        Check("-p selvedge-sim --lib eager_active_messages"),
    ),
    Bug(
        "a GPU's pool is taken for an allocation",
        "domain/src/driver/ze/context.rs",
        "slack == 0 || slack < page && size != POOL",
        "slack < page + POOL",
        on_fake_gpus("a_pools_dma_buf"),
    ),
    Bug(
        "a GPU's default stream is not waited for",
        "domain/src/driver/cuda/context.rs",
        "call!(api, cuStreamSynchronize(DEFAULT_STREAM))?;",
        "",
        on_fake_gpus("never_missed"),
    ),
    Bug(
        "a GPU's capture mode is left strict",
        "domain/src/driver/cuda/context.rs",
        "let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;",
        "let mut mode = 0;",
        on_fake_gpus("being_captured"),
    ),
    Bug(
        "a GPU's streams are kept through a reset",
        "domain/src/device/gpu.rs",
        "gpu.context.is_alive()",
        "true",
        on_fake_gpus("after_a_reset"),
    ),
    Bug(
        "a NIC's relaxed writes are not settled by a read",
        "rails/packet/src/copies/job.rs",
        "key.relaxed != 0",
        "false",
        on_the_card("relaxed_writes"),
    ),
    Bug(
        "a NIC's pin outlives its pages",
        "rails/packet/src/pins/mod.rs",
        "state.cache.forget(&change.range);",
        "",
        on_the_card("watched_memory --include-ignored"),
    ),
    Bug(
        "a NIC joins its first partition, as a limited member",
        "rails/packet/src/verbs/port.rs",
        "key & FULL_MEMBER != 0",
        "*key != 0",
        on_the_card("next_ports"),
    ),
    Bug(
        "a NIC's sender ignores its window",
        "rails/packet/src/link/mod.rs",
        "it.room().min(BATCH)",
        "it.room().max(BATCH).min(BATCH)",
        on_the_card("without_a_buffer"),
    ),
    Bug(
        "a NIC's queue pair is destroyed before its last event",
        "rails/packet/src/verbs/rc.rs",
        "self.retired.push(Retired {",
        "drop(Retired {",
        on_the_card("last_event"),
    ),
    Bug(
        "a NIC's address drops the bits that huge pages need",
        "rails/packet/src/verbs/domain.rs",
        "const KEPT_BITS: u32 = 30;",
        "const KEPT_BITS: u32 = 12;",
        on_the_card("keeps_its_pin"),
    ),
    Bug(
        "a NIC without interrupts is refused",
        "rails/packet/src/verbs/queues.rs",
        "libc::EOPNOTSUPP",
        "libc::EDOM",
        on_the_card("on_every_device"),
    ),
    Bug(
        "a pending request is dropped when the link is busy",
        "protocol/engine/src/send/start.rs",
        "Some(_) => return Step::Blocked,",
        "Some(_) => return { self.drop_operation(id); Step::Blocked },",
    ),
    Bug(
        "a later send overtakes a pending one",
        "protocol/engine/src/peer/mod.rs",
        "!self.sends.has_unsent() && ",
        "",
    ),
    Bug(
        "a send completes after its first fragment",
        "protocol/engine/src/send/pump.rs",
        "if operation.cursor.is_at_end() {",
        "if operation.cursor.moved() > 0 {",
    ),
    Bug(
        "a receive completes after its first fragment",
        "protocol/engine/src/receive/matched.rs",
        "if matched.filled < matched.len {",
        "if matched.filled == 0 {",
    ),
    Bug(
        "a credit is never returned",
        "protocol/engine/src/credit.rs",
        "Grant { frames, bytes,",
        "Grant { frames: 0, bytes,",
    ),
    Bug(
        "a wake-up is lost when credit arrives",
        "protocol/engine/src/receive/arrival.rs",
        "if self.peers[link].sends.has_queued() {",
        "if false {",
    ),
    Bug(
        "a dead peer's receive is left hanging",
        "protocol/engine/src/receive/queues.rs",
        "self.end_matched(id, Err(error));",
        "if error == Error::Cancelled { self.end_matched(id, Err(error)); }",
    ),
    Bug(
        "a request passes a write that a NIC is still reading",
        "protocol/engine/src/send/offer.rs",
        "if operation.work() == Work::Read {",
        "if true {",
    ),
    Bug(
        "replay drops a frame",
        "protocol/wire/src/replay/receiver.rs",
        "self.again = self.open.map(|_| Again::Head);",
        "self.position += self.open.take().map_or(0, |(len, _)| span(len));",
    ),
    Bug(
        "replay leaves out what the last rail had taken",
        "protocol/wire/src/replay/mod.rs",
        "(rail.resumed, self.sent) = (true, position);",
        "(rail.resumed, self.sent) = (true, position.max(self.sent));",
    ),
    Bug(
        "replay delivers a frame twice",
        "protocol/wire/src/replay/receiver.rs",
        "self.again = self.open.map(|_| Again::Head);",
        "self.again = self.open.map(|_| Again::Head); if self.open.is_none() { self.position = self.told; }",
    ),
    Bug(
        "replay delivers the start of a cut frame twice",
        "protocol/wire/src/replay/receiver.rs",
        "part = &part[known..];",
        "part = &part[..part.len() - known];",
    ),
    Bug(
        "replay acknowledges a frame before all of it has come",
        "protocol/wire/src/replay/receiver.rs",
        "(self.position / LINE as u64) as u32",
        "((self.position + self.open.map_or(0, |(len, _)| span(len))) / LINE as u64) as u32",
    ),
    Bug(
        "replay returns a loan that it has not copied",
        "protocol/wire/src/replay/mod.rs",
        "self.log.return_loans(end.get());",
        "",
    ),
    Bug(
        "replay keeps a loan that is revoked",
        "protocol/wire/src/replay/mod.rs",
        "self.log.return_loans(u64::MAX);",
        "",
    ),
    Bug(
        "replay's arbiter grants a rail twice",
        "protocol/wire/src/replay/arbiter.rs",
        "(self.newest + 1, false);",
        "(last + 1, false);",
    ),
    Bug(
        "replay's arbiter grants a rail while another is being made",
        "protocol/wire/src/replay/arbiter.rs",
        "if !self.is_over && last != self.newest {",
        "if false && last != self.newest {",
        REPLAY,
    ),
    Bug(
        "replay keeps frames without bound",
        "protocol/wire/src/replay/mod.rs",
        " && self.log.copied() < KEPT_MAX",
        "",
        REPLAY,
    ),
    Bug(
        "a send ends while replay still borrows its buffer",
        "protocol/engine/src/send/outcome.rs",
        "if self.sender.operations[id].lending.loan().is_some() {",
        "if false {",
    ),
    Bug(
        "a parked link is not woken for a reply",
        "protocol/engine/src/peer/park.rs",
        " || peer.link.outgoing.has_frames();",
        ";",
    ),
    Bug(
        "the last fragment of a send is not solicited",
        "rails/packet/src/verbs/rc.rs",
        "= packet.wake ||",
        "= packet.wake && packet.lent.is_none() ||",
        Check("-p selvedge-packet --test links solicited"),
    ),
    Bug(
        "a wake-up is lost as a ring goes back to the doorbell",
        "rails/transport/src/links/poll/rings.rs",
        "if is_in_doubt && rail.consumer.has_frame() {",
        "if false && is_in_doubt {",
        LOOM,
    ),
    Bug(
        "a wake-up is lost for want of a second look",
        "rails/transport/src/links/poll/rings.rs",
        "if is_new {",
        "if false {",
        LOOM,
    ),
    Bug(
        "a wake-up is lost when a ring gets room",
        "rails/transport/src/links/poll/rings.rs",
        "got_room |= rail.got_room();",
        "rail.got_room();",
        LOOM,
    ),
    Bug(
        "a slot is published before its payload",
        "rails/transport/src/shm/ring/producer.rs",
        "first.store(first, Release);",
        "first.store(first, Relaxed);",
        LOOM,
    ),
    Bug(
        "a direct copy is believed after its sender has revoked",
        "rails/transport/src/shm/direct/mod.rs",
        "fence(SeqCst);\n        if self.is_revoked(from) {",
        "if false {",
        LOOM,
    ),
    Bug(
        "a visitor enters the gate without the barrier",
        "worker/src/gate.rs",
        "barrier::raise();",
        "",
        LOOM,
    ),
]


def cargo_test(check: Check, *more: str) -> subprocess.CompletedProcess[str]:
    target = COPY / ("target-flagged" if check.rustflags else "target")
    environment = {**os.environ, "RUSTFLAGS": check.rustflags, "CARGO_TARGET_DIR": str(target)}
    command = ["cargo", "test", "--quiet", *more, *check.arguments.split()]
    return subprocess.run(command, cwd=COPY, env=environment, text=True, capture_output=True)


def try_bug(bug: Bug) -> tuple[bool, str]:
    """Says whether a test failed with the bug in, and how."""
    file = COPY / "crates" / bug.file
    source = file.read_text()
    if source.count(bug.right) != 1:
        return False, f"{bug.file} no longer has `{bug.right}` exactly once"
    file.write_text(source.replace(bug.right, bug.wrong))
    try:
        built = cargo_test(bug.check, "--no-run")
        if built.returncode != 0:
            return False, f"it does not compile:\n{built.stderr}"
        ran = cargo_test(bug.check)
    finally:
        file.write_text(source)
    causes = re.findall(r"panicked at .*\n(.*)", ran.stdout + ran.stderr)
    return ran.returncode != 0, causes[-1] if causes else "no test panicked"


def main() -> int:
    bugs = [bug for bug in BUGS if all(word in bug.name for word in sys.argv[1:])]
    shutil.rmtree(COPY / "crates", ignore_errors=True)
    shutil.copytree(ROOT / "crates", COPY / "crates", copy_function=shutil.copy)
    for folder in ("tests", "fuzz", "packaging"):
        shutil.copytree(ROOT / folder, COPY / folder, dirs_exist_ok=True)
    for manifest in [ROOT / "Makefile", *ROOT.glob("Cargo.*")]:
        shutil.copy(manifest, COPY)
    for check in {bug.check for bug in bugs}:
        if (ran := cargo_test(check)).returncode != 0:
            print(f"`cargo test {check.arguments}` fails without a bug:\n{ran.stdout}{ran.stderr}")
            return 1
    missed = 0
    for bug in bugs:
        caught, cause = try_bug(bug)
        missed += not caught
        print(f"{'caught' if caught else 'MISSED'}: {bug.name}\n    {cause}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
