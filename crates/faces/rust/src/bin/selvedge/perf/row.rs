//! One result, as a line of a table or of CSV.

use std::fmt;

use serde::Serialize;

use crate::units::Size;

pub const TABLE_HEADING: &str = "path  op              size     p50 µs     p99 µs   p99.9 µs     Mmsg/s       GB/s";
pub const CSV_HEADING: &str = "path,op,size,p50_us,p99_us,p999_us,mean_us,messages_per_second,bytes_per_second";

#[derive(Serialize)]
pub struct Row {
    pub path: &'static str,
    pub op: String,
    pub size: usize,
    pub p50_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub mean_us: f64,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
}

impl Row {
    pub fn csv(&self) -> String {
        let Self { path, op, size, p50_us, p99_us, p999_us, mean_us, .. } = self;
        let (rate, bandwidth) = (self.messages_per_second, self.bytes_per_second);
        format!("{path},{op},{size},{p50_us:.3},{p99_us:.3},{p999_us:.3},{mean_us:.3},{rate:.0},{bandwidth:.0}")
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { path, op, p50_us, p99_us, p999_us, .. } = self;
        let (size, rate, bandwidth) = (Size(self.size), self.messages_per_second / 1e6, self.bytes_per_second / 1e9);
        write!(out, "{path:6}{op:12}{size:>8} {p50_us:10.2} {p99_us:10.2} {p999_us:10.2} {rate:10.3} {bandwidth:10.3}")
    }
}
