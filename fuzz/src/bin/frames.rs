//! A peer's frames into the engine and replay, and a TCP stream into its reader.

#![no_main]

selvedge_fuzz::target!(selvedge_sim::fuzz::FRAMES, selvedge_transport::STREAM);
