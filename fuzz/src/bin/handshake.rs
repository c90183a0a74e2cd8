//! A caller's messages.

#![no_main]

selvedge_fuzz::target!(selvedge_transport::HANDSHAKE);
