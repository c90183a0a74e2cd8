//! A state that changes only as its table allows.

use std::fmt::Debug;

pub trait Transitions: Copy + Debug {
    fn may_become(self, next: Self) -> bool;
}

#[derive(Default)]
pub struct Machine<S>(S);

impl<S: Transitions> Machine<S> {
    #[inline(always)]
    pub fn get(&self) -> S {
        self.0
    }

    /// Debug builds check the table.
    #[inline(always)]
    #[track_caller]
    pub fn enter(&mut self, next: S) {
        debug_assert!(self.0.may_become(next), "{:?} cannot become {next:?}", self.0);
        self.0 = next;
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::Machine;
    use crate::peer::park::Parking;

    #[test]
    #[should_panic(expected = "Asked cannot become Parked")]
    fn a_step_that_the_table_lacks_is_caught() {
        let mut parking = Machine::default();
        parking.enter(Parking::Asked);
        parking.enter(Parking::Parked);
    }
}
