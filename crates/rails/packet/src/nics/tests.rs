//! The choice of NICs, on made-up sysfs trees.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use super::choice::{for_gpu, for_host};
use super::*;

const EFA: u8 = 0;
const INFINIBAND: u8 = 1;
const ETHERNET: u8 = 2;

struct Host {
    root: tempfile::TempDir,
    sites: Vec<Site>,
    gpus: Vec<String>,
    devices: u32,
}

impl Host {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), sites: Vec::new(), gpus: Vec::new(), devices: 0 }
    }

    fn folder(&self, path: &str) -> PathBuf {
        let folder = self.root.path().join(path);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    /// Puts a device below a port of its own on a switch. Each switch has its own host bridge.
    fn plug(&mut self, switch: u32, node: u32, class: &str) -> PathBuf {
        self.devices += 1;
        let (bus, address) = (self.devices, format!("0001:{:02x}:00.0", self.devices));
        let bridges = format!("pci0000:{switch:02x}/0000:{switch:02x}:01.0/0002:{switch:02x}:00.0/0003:{bus:02x}:00.0");
        let device = self.folder(&format!("devices/{bridges}/{address}"));
        fs::write(device.join("numa_node"), format!("{node}\n")).unwrap();
        fs::write(device.join("class"), format!("{class}\n")).unwrap();
        symlink(&device, self.folder("bus/pci/devices").join(address)).unwrap();
        device
    }

    fn gpu(&mut self, switch: u32, node: u32) {
        let device = self.plug(switch, node, "0x030200");
        self.gpus.push(device.file_name().unwrap().to_str().unwrap().to_owned());
    }

    fn nic(&mut self, switch: u32, node: u32, rate: u32, network: u8) {
        let (device, name) = (self.plug(switch, node, "0x020700"), format!("nic{}", self.sites.len()));
        let folder = self.folder(&format!("class/infiniband/{name}"));
        symlink(device, folder.join("device")).unwrap();
        let port = self.folder(&format!("class/infiniband/{name}/ports/1"));
        fs::write(port.join("rate"), format!("{rate} Gb/sec (4X NDR)\n")).unwrap();
        self.sites.push(Site::read(&folder, &name, 1, network));
        Site::look_for_gpus(&mut self.sites.iter_mut().collect::<Vec<_>>());
    }

    fn sites(&self) -> Vec<(NicId, &Site)> {
        (0..).zip(&self.sites).collect()
    }

    fn home(&self, node: u32, local_rank: usize) -> NicId {
        ranking(&self.sites(), Locality { node, local_rank })[0]
    }

    fn stripes(&self, node: u32, local_rank: usize) -> Vec<NicId> {
        for_host(&self.sites(), Locality { node, local_rank }, self.home(node, local_rank)).to_vec()
    }

    fn near_gpu(&self, gpu: usize) -> Vec<NicId> {
        for_gpu(&self.sites(), &self.sites[0].neighbour(&self.gpus[gpu]).unwrap(), self.home(0, 0)).to_vec()
    }
}

#[test]
fn eight_gpus_take_their_own_nics_and_leave_storage_and_bridges_alone() {
    for storage_rate in [200, 400] {
        let mut host = Host::new();
        host.nic(20, 0, storage_rate, INFINIBAND);
        host.nic(21, 0, 100, INFINIBAND);
        for switch in 0..8 {
            host.gpu(switch, switch / 4);
            host.nic(switch, switch / 4, 400, INFINIBAND);
        }
        let homes: Vec<_> = (0..8).map(|rank| host.home(rank as u32 / 4, rank)).collect();
        assert_eq!(homes, [2, 3, 4, 5, 6, 7, 8, 9]);
        assert!((0..8).all(|gpu| host.near_gpu(gpu) == [gpu as NicId + 2]));
        assert_eq!(BTreeSet::from_iter(host.stripes(1, 5)), (2..10).collect());
        assert_eq!(host.sites[2].pci_address(), Some("0001:04:00.0"));
    }
}

#[test]
fn thirty_two_efa_devices_are_shared_out() {
    let mut host = Host::new();
    for switch in 0..8 {
        host.gpu(switch, switch / 4);
        (0..4).for_each(|_| host.nic(switch, switch / 4, 100, EFA));
    }
    assert!((0..8).all(|gpu| host.near_gpu(gpu as usize) == Vec::from_iter(4 * gpu..4 * gpu + 4)));
    let homes: BTreeSet<_> = (0..32).map(|rank| host.home(rank as u32 / 16, rank)).collect();
    assert_eq!(homes.len(), 32);
    let stripes = host.stripes(1, 19);
    assert!(stripes.len() == 8 && stripes[0] == 19 && stripes.iter().all(|&nic| nic >= 16), "{stripes:?}");
}

#[test]
fn both_sockets_take_the_one_fast_nic_however_near_a_slow_one_is() {
    let mut host = Host::new();
    host.nic(0, 1, 25, ETHERNET);
    host.nic(1, 0, 200, INFINIBAND);
    host.gpu(0, 1);
    assert!((0..4).all(|rank| host.stripes(rank as u32 % 2, rank) == [1]));
    assert_eq!(host.near_gpu(0), [1]);
}

#[test]
fn each_socket_takes_its_own_nic_first() {
    let mut host = Host::new();
    (0..2).for_each(|node| host.nic(node, node, 200, ETHERNET));
    assert_eq!([host.stripes(0, 3), host.stripes(1, 4)], [[0, 1], [1, 0]]);
}
