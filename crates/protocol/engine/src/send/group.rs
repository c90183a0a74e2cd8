//! Who hears of an operation's end, and groups: many parts with one outcome.

use selvedge_base::error::Result;
use selvedge_domain::Buffer;

use crate::{Engine, Face, GroupId, Posted};

/// Who hears of an operation's end.
#[derive(Clone, Copy, Debug)]
pub enum Completion<T> {
    /// The face, with this token.
    Token(T),
    /// The group that it is a part of.
    Part(GroupId),
    /// Nobody. A failure goes to [`Face::lost`] and to the channel's next flush.
    Nobody,
}

impl<T> From<T> for Completion<T> {
    #[inline(always)]
    fn from(token: T) -> Self {
        Self::Token(token)
    }
}

pub struct Group<T> {
    pub(super) token: T,
    /// Its opener counts as one, so that the first part cannot end it.
    unfinished: usize,
    /// The first failure among its parts.
    result: Result<()>,
    /// What its parts' buffers are parts of.
    whole: Buffer,
}

impl<F: Face> Engine<F> {
    /// Opens a group, which ends with its last part. Post those with [`Completion::Part`], and then close it.
    pub fn open_group(&mut self, token: F::Token) -> Result<GroupId> {
        self.sender.groups.reserve()?;
        Ok(self.sender.groups.insert(Group { token, unfinished: 1, result: Ok(()), whole: Buffer::default() }))
    }

    pub(super) fn keep_for_group(&mut self, group: GroupId, whole: Buffer) {
        self.sender.groups[group].whole = whole;
    }

    /// Says that no more parts come. `result` is the failure of a part that could not be posted.
    pub fn close_group(&mut self, group: GroupId, result: Result<()>) -> Result<Posted> {
        match self.count_off(group, result) {
            Some(ended) => ended.result.map(|()| Posted::Done),
            None => Ok(Posted::Pending),
        }
    }

    pub(super) fn add_part(&mut self, group: GroupId) {
        self.sender.groups[group].unfinished += 1;
    }

    pub(super) fn end_part(&mut self, group: GroupId, result: Result<()>) {
        if let Some(Group { token, result, whole, .. }) = self.count_off(group, result) {
            drop(whole);
            self.face.sent(token, result);
        }
    }

    fn count_off(&mut self, id: GroupId, result: Result<()>) -> Option<Group<F::Token>> {
        let group = &mut self.sender.groups[id];
        group.result = group.result.and(result);
        group.unfinished -= 1;
        (group.unfinished == 0).then(|| self.sender.groups.remove(id))
    }
}
