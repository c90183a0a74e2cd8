//! The face that the engines report to.

use selvedge_engine::{Access, Face, Received};
use selvedge_error::Result;

/// An index into one of the world's lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Message(usize),
    Request(usize),
    Receive(usize),
}

#[derive(Debug)]
pub enum Event {
    Sent(Token, Result<()>),
    Received(Token, Received),
    Accessed(Access),
}

#[derive(Default)]
pub struct Recorder(pub Vec<Event>);

impl Face for Recorder {
    type Token = Token;

    fn sent(&mut self, token: Token, result: Result<()>) {
        self.0.push(Event::Sent(token, result));
    }

    fn received(&mut self, token: Token, message: &Received) {
        self.0.push(Event::Received(token, *message));
    }

    fn accessed(&mut self, access: &Access) {
        self.0.push(Event::Accessed(*access));
    }
}
