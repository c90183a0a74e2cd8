//! Our operations, from the call that posts them to their outcome, and all else that goes into a link.

pub mod abort;
pub mod channel;
pub mod flush;
pub mod group;
pub mod loan;
pub mod operation;
pub mod outcome;
pub mod post;
pub mod pump;
pub mod replies;
pub mod stream;
