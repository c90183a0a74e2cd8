//! What sysfs says of a port: how fast it is, and where it lies.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

/// The PCI classes of 3D controllers, other display controllers and accelerators. A server's VGA chip is none of them.
const GPU_CLASSES: [&str; 3] = ["0x0302", "0x0380", "0x1200"];
/// The distances of devices that share no PCI switch.
const SAME_ROOT: u32 = 100;
const SAME_NODE: u32 = 200;
const OTHER_NODE: u32 = 300;

/// A place on the PCI bus.
#[derive(Clone, Debug)]
pub(crate) struct Slot {
    /// The host bridge, the bridges below it, and the device.
    chain: Vec<String>,
    node: Option<u32>,
}

impl Slot {
    fn read(device: &Path) -> Option<Self> {
        let real = device.canonicalize().ok()?;
        let names = real.iter().map(|name| name.to_string_lossy().into_owned());
        let chain: Vec<_> = names.skip_while(|name| !(name.starts_with("pci") && name.contains(':'))).collect();
        (chain.len() > 1).then(|| Self { chain, node: first_word(&real.join("numa_node")) })
    }

    fn distance(&self, other: &Self) -> u32 {
        match self.chain.iter().zip(&other.chain).take_while(|(ours, theirs)| ours == theirs).count() {
            0 if self.node == other.node => SAME_NODE,
            0 => OTHER_NODE,
            1 => SAME_ROOT,
            shared => (self.chain.len() + other.chain.len() - 2 * shared) as u32,
        }
    }
}

/// A port's name, speed and place.
#[derive(Clone, Debug, Default)]
pub struct Site {
    /// Such as `mlx5_0:1`.
    pub name: String,
    /// Its speed in Gb/s, or zero if that is unknown.
    pub rate: u32,
    /// The link layer as verbs numbers it: none for EFA, InfiniBand, and then Ethernet.
    pub network: u8,
    slot: Option<Slot>,
    /// Whether it shares a switch with a GPU. Where some do, the others are for storage or management.
    is_beside_gpu: bool,
    /// The folder of all PCI devices.
    bus: PathBuf,
}

impl Site {
    /// One whose place is unknown.
    pub fn new(name: String, rate: u32) -> Self {
        Self { name, rate, ..Self::default() }
    }

    /// Reads a port of the device whose folder in `class/infiniband` is `folder`.
    pub(crate) fn read(folder: &Path, device: &str, port: u8, network: u8) -> Self {
        let bus = folder.ancestors().nth(3).map(|root| root.join("bus/pci/devices")).unwrap_or_default();
        let rate = first_word::<f32>(&folder.join(format!("ports/{port}/rate"))).unwrap_or(0.0) as u32;
        let slot = Slot::read(&folder.join("device"));
        Self { name: format!("{device}:{port}"), rate, network, slot, is_beside_gpu: false, bus }
    }

    /// Finds out which of a host's ports share a switch with a GPU. That matters only if there are several.
    pub(crate) fn look_for_gpus(sites: &mut [&mut Self]) {
        let [first, _, ..] = sites else { return };
        let is_gpu = |device: &PathBuf| {
            let class = first_word::<String>(&device.join("class")).unwrap_or_default();
            GPU_CLASSES.iter().any(|start| class.starts_with(start))
        };
        let devices = fs::read_dir(&first.bus).into_iter().flatten().flatten().map(|entry| entry.path());
        let gpus: Vec<_> = devices.filter(is_gpu).filter_map(|device| Slot::read(&device)).collect();
        for site in sites {
            site.is_beside_gpu = gpus.iter().any(|gpu| site.distance_to(gpu) < SAME_ROOT);
        }
    }

    /// Its PCI address, such as `0000:1b:00.0`. A NIC in software has none.
    pub fn pci_address(&self) -> Option<&str> {
        Some(self.slot.as_ref()?.chain.last()?)
    }

    /// The place of another device of its host.
    pub(crate) fn neighbour(&self, address: &str) -> Option<Slot> {
        Slot::read(&self.bus.join(address))
    }

    /// Sorts the better first, wherever the memory is. A host that has both keeps Ethernet for management.
    pub(crate) fn class(&self) -> impl Ord + Copy + use<> {
        (Reverse(self.rate), self.network, !self.is_beside_gpu)
    }

    pub(crate) fn distance_to(&self, other: &Slot) -> u32 {
        self.slot.as_ref().map_or(OTHER_NODE, |slot| slot.distance(other))
    }

    pub(crate) fn is_on_other_node(&self, node: u32) -> bool {
        self.slot.as_ref().and_then(|slot| slot.node).is_some_and(|ours| ours != node)
    }
}

fn first_word<T: std::str::FromStr>(file: &Path) -> Option<T> {
    fs::read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()
}
