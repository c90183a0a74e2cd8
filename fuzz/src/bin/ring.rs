//! A shared-memory ring whose peer writes anything.

#![no_main]

selvedge_fuzz::target!(selvedge_transport::RING);
