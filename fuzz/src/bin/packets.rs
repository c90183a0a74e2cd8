//! The packets of a link, and the notes by which two ends agree on a path.

#![no_main]

selvedge_fuzz::target!(selvedge_packet::fuzz::PACKETS, selvedge_packet::fuzz::NEGOTIATION);
