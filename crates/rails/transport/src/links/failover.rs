//! Gets another rail for a link that has lost its own, or gives its peer up.

use std::time::Duration;

use selvedge_base::error::Error;
use selvedge_wire::LinkId;

use crate::Links;
use crate::fault::{Fault, Loss};
use crate::handshake::{Call, Resumption, dial};
use crate::link::{self, End, Link, Need, Phase};
use crate::service::sleep;

/// Both ends notice a loss at about the same time. The one that does not lead lets the other call first.
const FOLLOWERS_PAUSE: Duration = Duration::from_millis(50);
/// The least that a rail which delivered nothing uses up of the time-out, so that such rails come ever more seldom.
const WASTE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(1);
/// However long a silence was, the candidates are tried for this long.
const TRYING_MIN: Duration = Duration::from_millis(500);

impl Links {
    #[cold]
    pub(crate) fn fail(&mut self, id: LinkId, fault: Fault) {
        match fault {
            Fault::Rail(loss) => self.lose_rail(id, loss),
            Fault::Link(error) => self.end(id, error),
        }
    }

    #[cold]
    pub(crate) fn lose_rail(&mut self, id: LinkId, loss: Loss) {
        let (greeted, delivered) = (self.is_greeted(id), self.has_delivered(id));
        let mut rail = self.take_rail(id);
        rail.streams().filter(|_| loss != Loss::HungUp).for_each(|stream| stream.abandon());
        let silence = self.settings.silence_timeout();
        let Some(link) = link::open(&mut self.table, id) else { return };
        tracing::debug!("lost rail {} of link {id}: {loss}", link.rail);
        if link.leaving && (delivered || link.replay.is_acknowledged()) {
            return self.end(id, Error::Cancelled);
        } else if let Phase::Parking { woken, .. } = link.phase {
            return self.finish_parking(id, woken);
        }
        if loss != Loss::HungUp {
            link.tallies.note_loss(&rail);
        }
        let (outage, progress) = (&mut link.outage, link.replay.acknowledged());
        if std::mem::replace(&mut outage.progress, progress) != progress || greeted && link.replay.is_acknowledged() {
            outage.wasted = Duration::ZERO;
        } else {
            outage.wasted += WASTE_MIN.max(pause_after(outage.wasted));
        }
        outage.wasted += if loss == Loss::Silent { silence } else { Duration::ZERO };
        outage.cause = Some(loss);
        link.phase = Phase::Stranded(Need::Lost { greeted });
        self.note_change(id);
    }

    /// Starts to get a rail for a stranded link. It is `watched` if the caller could act on the peer's failure.
    pub fn resume(&mut self, id: LinkId, watched: bool) {
        let Some(link) = link::open(&mut self.table, id) else { return };
        let (Phase::Stranded(need), Some(route)) = (&link.phase, &link.route) else { return };
        let (need, cause, wasted) = (*need, link.outage.cause, link.outage.wasted);
        let timeout = self.settings.timeout(watched);
        if route.link.is_local && need == (Need::Lost { greeted: true }) {
            // Nothing but the peer's end, or its word, breaks a rail within a host.
            return self.end(id, Error::PeerDied);
        } else if wasted > timeout {
            return self.give_up(id, if let Some(Loss::Device(error)) = cause { error } else { Error::NetworkSilent });
        }
        // A parked rail ended in order too, so its address is not in doubt.
        let hung_up = need == Need::Woken || need == Need::Lost { greeted: true } && cause == Some(Loss::HungUp);
        let call = Call {
            candidates: route.candidates.clone(),
            has_worked: true,
            timeout: (timeout - wasted).max(TRYING_MIN),
            failing_for: wasted,
            resumption: Some(Resumption { link: route.link.clone(), last: link.rail, hung_up }),
            ..Call::new(route.link.port.clone(), route.address)
        };
        let pause = match need {
            Need::Woken => Duration::ZERO,
            _ if cause == Some(Loss::Silent) => Duration::ZERO,
            _ => pause_after(wasted) + if route.link.leads { Duration::ZERO } else { FOLLOWERS_PAUSE },
        };
        let mailbox = self.mailbox.clone();
        let (serial, task) = self.spawn_attempt(id, call.port.clone(), async move {
            sleep(pause).await;
            dial(call, &mailbox).await
        });
        if let Some(link) = link::open(&mut self.table, id) {
            link.phase = Phase::Resuming { serial, _task: task };
        }
    }

    /// Ends a link whose peer may live, so that a later send tries afresh.
    pub(super) fn give_up(&mut self, id: LinkId, error: Error) {
        let is_final = link::open(&mut self.table, id).is_some_and(|link| link.is_connection);
        self.replace(id, Link::Ended(Box::new(End { error, data: Vec::new(), is_final })));
    }

    /// Finds out whether the peer still has a link.
    pub fn probe(&mut self, id: LinkId) {
        self.unpark(id);
        if let Some(link) = link::open(&mut self.table, id).filter(|link| link.replay.is_resumed()) {
            // A kernel that has forgotten the socket answers this with a reset.
            link.replay.acknowledge();
            self.send_log(id);
        }
    }
}

fn pause_after(wasted: Duration) -> Duration {
    (wasted / 4).min(PAUSE_MAX)
}
