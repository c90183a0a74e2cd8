//! In the timed model, transfers keep NICs of 400 Gb/s busy. Its clocks are its own, so the machine's load cannot matter.

use selvedge_sim::timed::{Traffic, Trial};

const STREAM: Trial = Trial { traffic: Traffic::Messages, size: 64 << 10, window: 64, nics: 1, keeps_pins: true };

fn assert_fills(trial: Trial) {
    let share = trial.share_of_wire();
    assert!((0.9..1.0).contains(&share), "{trial:?} gets {share:.2} of the wire");
}

#[test]
fn streams_fill_a_nic_from_64_kib() {
    assert_fills(STREAM);
    assert_fills(Trial { size: 1 << 20, window: 4, ..STREAM });
}

#[test]
fn batches_of_16_kib_pages_fill_a_nic() {
    for traffic in [Traffic::Writes(1024), Traffic::Reads(1024)] {
        assert_fills(Trial { traffic, size: 16 << 10, window: 1, ..STREAM });
    }
}

#[test]
fn one_message_of_64_mib_fills_eight_nics() {
    assert_fills(Trial { size: 64 << 20, window: 1, nics: 8, ..STREAM });
}

#[test]
fn registering_each_message_does_not() {
    assert!(Trial { size: 1 << 20, window: 4, keeps_pins: false, ..STREAM }.share_of_wire() < 0.3);
}
