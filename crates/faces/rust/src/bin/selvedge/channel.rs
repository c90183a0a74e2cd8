//! The out-of-band socket between two sides of the tool: one JSON document a line.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use crate::status::Status;

const LINE_MAX: u64 = 1 << 20;

pub struct Channel {
    reader: BufReader<Socket>,
    /// What messages call the other side.
    pub other: String,
}

impl Channel {
    pub fn new(socket: impl Into<OwnedFd>, other: impl Into<String>) -> Self {
        Self { reader: BufReader::new(socket.into().into()), other: other.into() }
    }

    /// A second handle for another thread to send on.
    pub fn sender(&self) -> io::Result<Self> {
        Ok(Self::new(self.reader.get_ref().try_clone()?, &self.other))
    }

    /// A second handle for another thread to receive on. It takes along whatever this one has read ahead.
    pub fn receiver(&mut self) -> io::Result<Self> {
        let sender = self.sender()?;
        Ok(std::mem::replace(self, sender))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.write(&Ok(message))
    }

    /// Passes `result` on. If it is an error, the other side's next receive fails with it too.
    pub fn share<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| _ = self.write(&Err::<(), _>(format!("{error:#}"))))
    }

    /// As [`share`](Self::share), for work that both sides do together. If this side failed only because the other
    /// closed its endpoint, the result is the other's error, which is the cause.
    pub fn settle<T>(&mut self, result: Result<T>) -> Result<T> {
        if result.as_ref().is_err_and(|error| error.downcast_ref() == Some(&selvedge::Error::PeerClosed)) {
            self.await_end(Duration::from_secs(1))?;
        }
        self.share(result)
    }

    /// Waits for the next message, for at most `limit` if there is one.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: impl Into<Option<Duration>>) -> Result<T> {
        let line = self.line(limit.into())?.ok_or_else(|| self.gone())?;
        match serde_json::from_slice::<Result<T, String>>(&line) {
            Ok(message) => message.map_err(|reason| anyhow!("{} failed: {reason}", self.other)),
            Err(_) => Err(Status::Usage.because(format!("{} does not speak this tool's protocol", self.other))),
        }
    }

    /// Drops what the other side has sent until it too has said `word`, so that both can go on after a failure.
    pub fn fall_in(&mut self, word: &str, limit: Duration) -> Result<()> {
        self.send(&("in step", word))?;
        let mut wanted = serde_json::to_vec(&Ok::<_, String>(("in step", word)))?;
        wanted.push(b'\n');
        while self.line(Some(limit))?.ok_or_else(|| self.gone())? != wanted {}
        Ok(())
    }

    /// Sends each message to `to`, on a thread of its own. The last is the error that ends the channel.
    pub fn forward<T: DeserializeOwned, U: Send + 'static>(
        &mut self,
        to: Sender<U>,
        wrap: impl Fn(Result<T>) -> U + Send + 'static,
    ) -> io::Result<()> {
        let mut receiver = self.receiver()?;
        std::thread::spawn(move || {
            loop {
                let message = receiver.receive(None);
                let ends = message.is_err();
                if to.send(wrap(message)).is_err() || ends {
                    return;
                }
            }
        });
        Ok(())
    }

    /// Waits for the other side to hang up. It fails if that side reports an error first.
    pub fn await_end(&mut self, limit: Duration) -> Result<()> {
        match self.line(Some(limit))?.map(|line| serde_json::from_slice::<Result<(), String>>(&line)) {
            Some(Ok(Err(reason))) => Err(anyhow!("{} failed: {reason}", self.other)),
            _ => Ok(()),
        }
    }

    /// Whether the other side has sent something or hung up.
    pub fn has_news(&self) -> bool {
        !self.reader.buffer().is_empty() || self.becomes(PollFlags::IN, 0)
    }

    /// Fails if the other side has hung up, or does within a second.
    pub fn check_alive(&self) -> Result<()> {
        if self.becomes(PollFlags::RDHUP, 1) { Err(self.gone()) } else { Ok(()) }
    }

    fn becomes(&self, state: PollFlags, seconds: i64) -> bool {
        let limit = Timespec { tv_sec: seconds, tv_nsec: 0 };
        poll(&mut [PollFd::new(self.reader.get_ref(), state)], Some(&limit)).is_ok_and(|ready| ready > 0)
    }

    fn write<T: Serialize>(&mut self, message: &Result<T, String>) -> Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.reader.get_ref().write_all(&line).map_err(|_| self.gone())
    }

    /// The next line, or nothing if the other side has hung up.
    fn line(&mut self, limit: Option<Duration>) -> Result<Option<Vec<u8>>> {
        // The kernel takes a limit of zero for none.
        self.reader.get_ref().set_read_timeout(limit.map(|limit| limit.max(Duration::from_millis(1))))?;
        let mut line = Vec::new();
        match self.reader.by_ref().take(LINE_MAX).read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(Status::Lost.because(format!("{} has stalled", self.other)))
            }
            // A process that is killed may leave half a line.
            _ => Ok(line.ends_with(b"\n").then_some(line)),
        }
    }

    fn gone(&self) -> anyhow::Error {
        Status::Lost.because(format!("{} has gone", self.other))
    }
}
