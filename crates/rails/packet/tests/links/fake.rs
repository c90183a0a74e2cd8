//! Builds the fake devices of `tests/rdma/fake`, and lends their controls to one test at a time.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use selvedge_base::settings::Settings;

/// `struct controls`.
#[repr(C)]
pub struct Controls {
    pub loss_percent: Word,
    pub cut: Word,
    pub ignore_solicited: Word,
    pub requests: Word,
    pub doorbells: Word,
    pub signalled: Word,
    pub inlined: Word,
    pub bytes_in_place: Word,
    pub bytes_copied: Word,
    pub reordered: Word,
    pub refused: Word,
    pub regions: Word,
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
}

impl Fake {
    /// The fake on a faultless network, unless the headers that it is built with are missing.
    pub fn lock() -> Option<MutexGuard<'static, Fake>> {
        static FAKE: LazyLock<Option<Mutex<Fake>>> = LazyLock::new(|| Fake::build().map(Mutex::new));
        let fake = FAKE.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        let Controls { loss_percent, cut, ignore_solicited, .. } = fake.controls;
        [loss_percent, cut, ignore_solicited].into_iter().for_each(|fault| fault.set(0));
        Some(fake)
    }

    fn build() -> Option<Fake> {
        selvedge_abi_check::Check::against(&["infiniband/efadv.h"])?;
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libfake-verbs.so");
        let partial = library.with_extension(std::process::id().to_string());
        let built = Command::new("cc")
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/rdma/fake"))
            .args(["-O1", "-g", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"])
            .args(["devices.c", "queues.c", "posting.c", "network.c", "-o"])
            .arg(&partial)
            .status();
        assert!(built.unwrap().success());
        std::fs::rename(partial, &library).unwrap();
        // SAFETY: the symbol has this type, and the library is never unloaded.
        let controls = unsafe {
            let loaded = Box::leak(Box::new(libloading::Library::new(&library).unwrap()));
            &**loaded.get::<*const Controls>(b"fake_verbs").unwrap()
        };
        Some(Fake { library, controls })
    }

    pub fn settings(&self, device: &str) -> Settings {
        let mut settings = Settings { verbs_library: Some(self.library.clone()), ..Settings::default() };
        settings.set("RDMA_DEVICE", device).unwrap();
        settings
    }
}
