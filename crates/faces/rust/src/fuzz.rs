//! A key that is taken, as bytes or as text, comes back the same from both forms.

use selvedge_test_kit::Harness;

use crate::Key;

pub const KEYS: Harness = Harness { run, samples: || vec![b" 0123456789abcDEF/4096\n".into()] };

fn run(bytes: &[u8]) {
    let stored = Key::from_bytes(bytes).ok();
    assert_eq!(stored.map(Key::to_bytes).as_ref(), bytes.first_chunk());
    for key in stored.into_iter().chain(String::from_utf8_lossy(bytes).parse()) {
        assert_eq!((Key::from_bytes(&key.to_bytes()), key.to_string().parse()), (Ok(key), Ok(key)));
        assert_eq!(format!("{key:?}"), format!("Key {{ size: {}, .. }}", key.size()), "it shows its secret");
    }
}

#[test]
fn seeded_inputs() {
    KEYS.check(3000);
}
