//! The face that the engines report to.

use selvedge_base::error::Result;
use selvedge_engine::{Access, Face, Loss, Received};

/// An index into one of the world's lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Message(usize),
    Request(usize),
    Flush(usize),
    Receive(usize),
}

#[derive(Debug)]
pub enum Event {
    Sent(Token, Result<()>),
    Received(Token, Received),
    Accessed(Access),
    Lost(Loss),
}

#[derive(Default)]
pub struct Recorder {
    pub events: Vec<Event>,
    /// The notices of writes that the program has not looked at.
    pub unread: usize,
}

impl Face for Recorder {
    type Token = Token;

    fn sent(&mut self, token: Token, result: Result<()>) {
        self.events.push(Event::Sent(token, result));
    }

    fn received(&mut self, token: Token, message: &Received) {
        self.events.push(Event::Received(token, *message));
    }

    fn lost(&mut self, loss: &Loss) {
        self.events.push(Event::Lost(*loss));
    }

    fn name_of(token: &Token) -> u64 {
        let (Token::Message(number) | Token::Request(number) | Token::Flush(number) | Token::Receive(number)) = token;
        *number as u64
    }

    fn accessed(&mut self, access: &Access) {
        self.events.push(Event::Accessed(*access));
        self.unread += usize::from(access.notice.is_some());
    }

    fn unread(&self) -> usize {
        self.unread
    }
}
