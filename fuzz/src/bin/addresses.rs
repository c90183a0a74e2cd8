//! Addresses, in every form that an interface takes.

#![no_main]

selvedge_fuzz::target!(selvedge_fabric_provider::discovery::fuzz::ADDRESSES, ucp::fuzz::ADDRESSES);
