//! The ways that data can reach a peer.

use std::fmt;
use std::str::FromStr;

/// One way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Path {
    /// An endpoint's messages to itself.
    Loopback,
    /// Shared memory, within a host.
    Shm,
    /// TCP.
    Tcp,
    /// UDP, made reliable.
    Udp,
    /// Reliable connections of InfiniBand or RoCE.
    Rc,
    /// Datagrams of InfiniBand or RoCE, made reliable.
    Ud,
    /// The Elastic Fabric Adapter.
    Efa,
    /// As [`Rc`](Self::Rc), with a ConnectX NIC's queues written directly. It is used only where it is named.
    Mlx5,
}

impl Path {
    /// Every path. `path as usize` is its index here.
    pub const ALL: [Path; 8] =
        [Self::Loopback, Self::Shm, Self::Tcp, Self::Udp, Self::Rc, Self::Ud, Self::Efa, Self::Mlx5];

    /// The name in settings and reports.
    pub const fn name(self) -> &'static str {
        ["self", "shm", "tcp", "udp", "rc", "ud", "efa", "mlx5"][self as usize]
    }

    /// Whether it goes through an RDMA device.
    pub const fn is_rdma(self) -> bool {
        matches!(self, Self::Rc | Self::Ud | Self::Efa | Self::Mlx5)
    }

    /// Whether its NICs may read and write a peer's memory.
    pub const fn has_copies(self) -> bool {
        matches!(self, Self::Rc | Self::Efa | Self::Mlx5)
    }

    /// What a peer sees of it.
    pub const fn on_wire(self) -> Self {
        if matches!(self, Self::Mlx5) { Self::Rc } else { self }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(self.name())
    }
}

impl FromStr for Path {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|path| path.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("{text:?} is not one of shm, tcp, udp, rc, ud, efa and mlx5"))
    }
}

/// A set of paths. One that is parsed always has [`Path::Loopback`], since an endpoint can always reach itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Paths(u8);

impl Paths {
    /// Every path that need not be named, which is all but [`Path::Mlx5`].
    pub const ALL: Paths = Paths(!(1 << Path::Mlx5 as u8));

    /// Whether the set has `path`.
    pub const fn contains(self, path: Path) -> bool {
        self.0 & (1 << path as u8) != 0
    }

    /// One bit for each path, in the order of [`Path::ALL`].
    pub const fn bits(self) -> u8 {
        self.0
    }

    /// The reverse of [`bits`](Self::bits), for the paths that a peer can see.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }

    /// The paths in the set.
    pub fn iter(self) -> impl Iterator<Item = Path> {
        Path::ALL.into_iter().filter(move |&path| self.contains(path))
    }
}

impl FromIterator<Path> for Paths {
    fn from_iter<I: IntoIterator<Item = Path>>(paths: I) -> Self {
        Self(paths.into_iter().fold(0, |bits, path| bits | (1 << path as u8)))
    }
}

impl fmt::Display for Paths {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.iter().filter(|&path| path != Path::Loopback).map(Path::name).collect();
        match names[..] {
            _ if *self == Self::ALL => out.pad("all"),
            [] => out.pad(Path::Loopback.name()),
            _ => out.pad(&names.join(",")),
        }
    }
}

impl FromStr for Paths {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut names = crate::settings::value::items(text).peekable();
        names.peek().ok_or("expected `all`, or a list of shm, tcp, udp, rc, ud, efa and mlx5")?;
        names.try_fold(Self::from_iter([Path::Loopback]), |paths, name| {
            let named = if name.eq_ignore_ascii_case("all") { Self::ALL } else { Self::from_iter([name.parse()?]) };
            Ok(Self(paths.0 | named.0))
        })
    }
}
