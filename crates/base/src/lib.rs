//! What all of Selvedge stands on: errors, settings, and what it needs of its process.

pub mod error;
pub mod settings;
pub mod system;
