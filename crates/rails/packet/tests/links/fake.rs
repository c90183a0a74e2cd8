//! Builds the fake devices of `tests/rdma/fake`, and lends their controls to one test at a time.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use selvedge_base::settings::Settings;

/// Bits for [`Fake::take_down`].
pub const INFINIBAND: u64 = 1 << 2;
pub const TWIN: u64 = 1 << 5;

/// `struct controls`.
#[repr(C)]
pub struct Controls {
    pub loss_percent: Word,
    pub cut: Word,
    pub ignore_solicited: Word,
    pub isolated: Word,
    down: Word,
    held: Word,
    pub requests: Word,
    pub doorbells: Word,
    pub signalled: Word,
    pub inlined: Word,
    pub bytes_in_place: Word,
    pub bytes_copied: Word,
    pub reordered: Word,
    pub refused: Word,
    pub regions: Word,
    pub registrations: Word,
    pub bytes_sent: Word,
    pub stalls: Word,
    pub pairs: Word,
    pub destroyed_early: Word,
    pub relaxed_writes: Word,
    pub traffic_class: Word,
    pub service_level: Word,
}

#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed) as usize
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// What has been counted since the last call.
    pub fn take(&self) -> usize {
        self.0.swap(0, Relaxed) as usize
    }
}

pub struct Fake {
    library: PathBuf,
    pub controls: &'static Controls,
    take_down: extern "C" fn(u64),
}

/// The devices carry out no work until this is dropped.
pub struct Held(&'static Word);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.set(0);
    }
}

impl Fake {
    /// The fake on a faultless network, unless the headers that it is built with are missing.
    pub fn lock() -> Option<MutexGuard<'static, Fake>> {
        static FAKE: LazyLock<Option<Mutex<Fake>>> = LazyLock::new(|| Fake::build().map(Mutex::new));
        let fake = FAKE.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        let Controls { loss_percent, cut, ignore_solicited, isolated, .. } = fake.controls;
        [loss_percent, cut, ignore_solicited, isolated].into_iter().for_each(|fault| fault.set(0));
        fake.take_down(0);
        Some(fake)
    }

    /// Takes these ports down, and brings the others up.
    pub fn take_down(&self, ports: u64) {
        (self.take_down)(ports);
    }

    pub fn hold(&self) -> Held {
        self.controls.held.set(1);
        Held(&self.controls.held)
    }

    fn build() -> Option<Fake> {
        selvedge_abi_check::Check::against(&["infiniband/efadv.h"])?;
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libfake-verbs.so");
        let partial = library.with_extension(std::process::id().to_string());
        let built = Command::new("cc")
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/rdma/fake"))
            .args(["-O1", "-g", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"])
            .args(["devices.c", "events.c", "queues.c", "posting.c", "network.c", "-o"])
            .arg(&partial)
            .status();
        assert!(built.unwrap().success());
        std::fs::rename(partial, &library).unwrap();
        // SAFETY: the symbols have these types, and the library is never unloaded.
        let (controls, take_down) = unsafe {
            let loaded = Box::leak(Box::new(libloading::Library::new(&library).unwrap()));
            (&**loaded.get::<*const Controls>(b"fake_verbs").unwrap(), *loaded.get(b"fake_verbs_take_down").unwrap())
        };
        Some(Fake { library, controls, take_down })
    }

    pub fn settings(&self, device: &str) -> Settings {
        let mut settings = Settings { verbs_library: Some(self.library.clone()), ..Settings::default() };
        settings.set("RDMA_DEVICE", device).unwrap();
        settings
    }
}
