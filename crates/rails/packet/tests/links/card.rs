//! Runs a test on the software card of `tests/rdma/card`, and lends it the card's controls.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, fs};

use libloading::os::unix::Library;
use selvedge_base::settings::Settings;

/// Bits for [`SoftCard::take_down`].
pub const INFINIBAND: u64 = 1 << 2;
pub const TWIN: u64 = 1 << 5;
/// Bits for [`Controls::efa_lacks`].
pub const INTERRUPTS: u64 = 1;
pub const WRITES: u64 = 4;

/// `struct controls`.
#[repr(C)]
pub struct Controls {
    pub loss_percent: Word,
    pub cut: Word,
    pub ignore_solicited: Word,
    pub isolated: Word,
    pub efa_lacks: Word,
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
    pub hop_limit: Word,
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

pub struct SoftCard {
    pub controls: &'static Controls,
    take_down: extern "C" fn(u64),
    run: extern "C" fn() -> bool,
}

/// The card hears no doorbell and does no work until this is dropped.
pub struct Held(&'static Word);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.set(0);
    }
}

impl SoftCard {
    /// The card, in a process that has it preloaded. Any other runs the calling test in such processes, and gets none:
    /// one with the system's rdma-core, and one with the newer that comes with the tests' Open MPI.
    pub fn start() -> Option<Self> {
        let program = Library::this();
        // SAFETY: the symbols have these types.
        if let Ok(controls) = unsafe { program.get::<*const Controls>(b"soft_card") } {
            // SAFETY: as above.
            return Some(unsafe {
                let (take_down, run) =
                    (*program.get(b"soft_card_take_down").unwrap(), *program.get(b"soft_card_run").unwrap());
                Self { controls: &**controls, take_down, run }
            });
        }
        static LIBRARY: LazyLock<Option<PathBuf>> = LazyLock::new(build);
        let newer = env::var_os("SELVEDGE_TEST_CACHE").map(|cache| Path::new(&cache).join("openmpi/lib"));
        for libraries in [PathBuf::new()].into_iter().chain(newer) {
            let ran = Command::new(env::current_exe().unwrap())
                .args([std::thread::current().name().unwrap(), "--exact", "--include-ignored"])
                .envs([("LD_PRELOAD", LIBRARY.as_ref()?), ("LD_LIBRARY_PATH", &libraries)])
                .output()
                .unwrap();
            let [out, errors] = [&ran.stdout, &ran.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            assert!(ran.status.success() && out.contains(" 1 passed"), "with {libraries:?}: {out}{errors}");
        }
        None
    }

    /// Whether its `libefa` is new enough to write.
    pub fn efa_writes(&self) -> bool {
        env::var_os("LD_LIBRARY_PATH").is_some_and(|folder| !folder.is_empty())
            && self.controls.efa_lacks.get() & WRITES as usize == 0
    }

    /// Takes these ports down, and brings the others up.
    pub fn take_down(&self, ports: u64) {
        (self.take_down)(ports);
    }

    pub fn hold(&self) -> Held {
        self.controls.held.set(1);
        self.run();
        Held(&self.controls.held)
    }

    /// Has it hear every doorbell, and do all that it can.
    pub fn run(&self) {
        while (self.run)() {}
    }

    pub fn settings(&self, device: &str) -> Settings {
        let mut settings = Settings::default();
        settings.set("RDMA_DEVICE", device).unwrap();
        settings
    }
}

/// Its folder is named for its sources, since it keeps its sysfs there.
fn build() -> Option<PathBuf> {
    selvedge_abi_check::Check::against(&["infiniband/mlx5dv.h"])?;
    // SAFETY: rdma-core's library may be loaded into any process.
    if let Err(error) = unsafe { Library::new("libibverbs.so.1") } {
        let _ =
            std::io::Write::write_all(&mut std::io::stderr(), format!("skipped: no libibverbs: {error}\n").as_bytes());
        return None;
    }
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/rdma/card");
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    files.iter().for_each(|file| fs::read(file).unwrap().hash(&mut hasher));
    let library = env::current_exe().unwrap().with_file_name(format!("card-{:x}/libsoft-card.so", hasher.finish()));
    if !library.exists() {
        fs::create_dir_all(library.parent()?).unwrap();
        let partial = library.with_extension(std::process::id().to_string());
        let built = Command::new("cc")
            .args(["-O1", "-g", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-o"])
            .arg(&partial)
            .args(files.iter().filter(|file| file.extension().is_some_and(|it| it == "c")))
            .status();
        assert!(built.unwrap().success());
        fs::rename(partial, &library).unwrap();
    }
    Some(library)
}
