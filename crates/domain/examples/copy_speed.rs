//! Prints how fast each driver copies 64 MiB in each way, as lines of `kind way bytes-per-second`.

use selvedge_base::error::Result;
use selvedge_domain::{Device, DeviceMemory, Kind};

const SIZE: usize = 64 << 20;
const ROUNDS: usize = 20;

fn speed(from: Option<Device>, to: Device) -> Result<f64> {
    let source = from.map(|device| DeviceMemory::new(device, SIZE)).transpose()?;
    let time = DeviceMemory::new(to, SIZE)?.time_copy_from(source.as_ref(), ROUNDS)?;
    Ok(SIZE as f64 / time.as_secs_f64())
}

fn main() {
    for kind in Kind::ALL {
        let devices = kind.available().inspect_err(|reason| eprintln!("{kind}: {reason}")).unwrap_or_default();
        let Some(first) = devices.first().map(|info| info.device) else { continue };
        let across = devices.get(1).map(|second| ("xd2d", Some(first), second.device));
        for (way, from, to) in [("h2d", None, first), ("d2d", Some(first), first)].into_iter().chain(across) {
            match speed(from, to) {
                Ok(speed) => println!("{kind} {way} {speed:.0}"),
                Err(error) => eprintln!("{kind} {way}: {error}"),
            }
        }
    }
}
