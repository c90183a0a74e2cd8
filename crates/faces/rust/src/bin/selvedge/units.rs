//! Sizes and times in options and reports.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use selvedge_base::settings::{format_duration, format_size, parse_duration, parse_size};
use serde::{Deserialize, Serialize};

/// The size of a message, up to 1 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size(pub usize);

/// A time above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub Duration);

impl Size {
    pub const MAX: usize = 1 << 30;
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Some(parse_size(text)?).filter(|&size| size <= Self::MAX).map(Self).ok_or_else(|| "the most is 1GiB".into())
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Some(parse_duration(text)?).filter(|time| !time.is_zero()).map(Self).ok_or_else(|| "it must be above 0".into())
    }
}

macro_rules! as_text {
    ($type:ty, $format:ident) => {
        impl fmt::Display for $type {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.pad(&$format(self.0))
            }
        }

        impl TryFrom<String> for $type {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    };
}

as_text!(Size, format_size);
as_text!(Time, format_duration);

/// An amount such as `1.25 GB`, in powers of 1000.
pub fn bytes(amount: f64) -> String {
    let units = [("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)];
    match units.into_iter().find(|&(_, factor)| amount >= factor) {
        Some((unit, factor)) => format!("{:.2} {unit}", amount / factor),
        None => format!("{amount:.0} B"),
    }
}

/// The name that a choice has on the command line.
pub fn name(choice: &impl clap::ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
