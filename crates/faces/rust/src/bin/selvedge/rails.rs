//! The rails that `inspect` and `run --stats` show.

use serde::{Deserialize, Serialize};

use crate::units;

/// The titles of a [`Rail::row`].
pub const HEADING: [&str; 7] = ["path", "interface", "address", "sent", "received", "rate", "losses"];

/// As a worker describes one.
#[derive(Serialize, Deserialize)]
pub struct Rail {
    path: String,
    interface: Option<String>,
    local: Option<String>,
    #[serde(skip_serializing)]
    pub remote: Option<String>,
    #[serde(skip_serializing)]
    pub connections: u64,
    bytes_sent: u64,
    bytes_received: u64,
    bytes_per_second: Option<u64>,
    losses: u64,
}

impl Rail {
    pub fn row(&self) -> Vec<String> {
        let [interface, local] = [&self.interface, &self.local].map(|it| it.clone().unwrap_or("-".into()));
        let [sent, received] = [self.bytes_sent, self.bytes_received].map(|bytes| units::bytes(bytes as f64));
        let rate = self.bytes_per_second.map_or("-".into(), |rate| format!("{}/s", units::bytes(rate as f64)));
        vec![self.path.clone(), interface, local, sent, received, rate, self.losses.to_string()]
    }

    /// Adds it to the total of its address. A rate is the highest of any.
    pub fn add_to(self, totals: &mut Vec<Self>) {
        let is_alike = |it: &Self| (&it.path, &it.local, &it.interface) == (&self.path, &self.local, &self.interface);
        let Some(total) = totals.iter_mut().find(|it| is_alike(it)) else {
            return totals.push(self);
        };
        total.bytes_sent += self.bytes_sent;
        total.bytes_received += self.bytes_received;
        total.bytes_per_second = total.bytes_per_second.max(self.bytes_per_second);
        total.losses += self.losses;
    }
}
