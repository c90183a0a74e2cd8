//! Variables, `selvedge.toml` and `ucx.conf`.

#![no_main]

selvedge_fuzz::target!(selvedge_base::settings::fuzz::VARIABLES, selvedge_base::settings::fuzz::FILE, ucp::fuzz::FILE);
