//! Remote keys, and offers of device memory.

#![no_main]

selvedge_fuzz::target!(selvedge::fuzz::KEYS, ucp::fuzz::KEYS, selvedge_domain::OFFERS);
