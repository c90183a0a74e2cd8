//! Every operation on every datatype, against arithmetic on wide numbers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use selvedge_domain::{
    Atomic, AtomicOp, AtomicOp::*, Datatype, Datatype::*, Domain, Extent, Region, RegionCache, Rights,
};

/// Memory under key 0, cut in two segments at `cut`.
struct Target {
    regions: Arc<Domain>,
    words: Box<[AtomicU64; 16]>,
}

impl Target {
    fn new(cut: usize) -> Self {
        let words = Box::new([const { AtomicU64::new(0) }; 16]);
        let start = words.as_ptr().cast::<u8>();
        let memory = vec![Extent::host(start, cut), Extent::host(start.wrapping_add(cut), 128 - cut)];
        let regions = Arc::new(Domain::default());
        // SAFETY: the words live as long as the table.
        unsafe { regions.register(0, Region { memory, rights: Rights::READ | Rights::WRITE, ..Region::default() }) }
            .unwrap();
        Self { regions, words }
    }

    fn cache(&self) -> RegionCache {
        RegionCache::new(self.regions.clone())
    }

    /// What the elements at `at` become. Checks that their old value is fetched and that nothing else changes.
    fn run(&self, at: usize, atomic: Atomic, old: &[u8], operand: &[u8], compare: &[u8]) -> Vec<u8> {
        self.words.iter().for_each(|word| word.store(0, Relaxed));
        // SAFETY: it asks for the right to write.
        unsafe { self.regions.access(0, at as u64, old.len(), Rights::WRITE, |buffer| buffer.write(0, old)) }.unwrap();
        let operand = if atomic.has_operand() { operand } else { &[] };
        let compare = if atomic.has_compare() { compare } else { &[] };
        let (count, mut fetched) = (old.len() / atomic.size(), vec![9]);
        self.cache().atomic(0, at as u64, atomic, count, operand, compare, Some(&mut fetched)).unwrap();
        assert_eq!(fetched, [&[9], old].concat(), "{atomic:?}");
        let mut all: Vec<u8> = self.words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect();
        let new = all.drain(at..at + old.len()).collect();
        assert!(all.iter().all(|&byte| byte == 0), "{atomic:?} touched its neighbours");
        new
    }
}

fn valid(datatype: Datatype) -> impl Iterator<Item = Atomic> {
    AtomicOp::ALL.iter().map(move |&op| Atomic { op, datatype }).filter(|atomic| atomic.is_valid())
}

/// Runs `atomic` on three elements, one for each rotation of every three values, and on one alone: aligned, unaligned and cut.
fn check_all<T: Copy + std::fmt::Debug>(
    atomic: Atomic,
    values: &[T],
    encode: impl Fn(T) -> Vec<u8>,
    reference: impl Fn(T, T, T) -> T,
) {
    let places = [(Target::new(0), 0), (Target::new(0), 3), (Target::new(1), 0)];
    let compares = if atomic.has_compare() { values } else { &values[..1] };
    for (&a, &b) in values.iter().flat_map(|a| values.iter().map(move |b| (a, b))) {
        for (&c, (target, at)) in compares.iter().flat_map(|c| places.iter().map(move |place| (c, place))) {
            let bytes = |elements: [T; 3]| elements.map(&encode).concat();
            let got = target.run(*at, atomic, &bytes([a, b, c]), &bytes([b, c, a]), &bytes([c, a, b]));
            let want = bytes([reference(a, b, c), reference(b, c, a), reference(c, a, b)]);
            assert_eq!(got, want, "{atomic:?} on {a:?}, {b:?}, {c:?} at {at}");
            let alone = target.run(*at, atomic, &encode(a), &encode(b), &encode(c));
            assert_eq!(alone, encode(reference(a, b, c)), "{atomic:?} on {a:?} alone, with {b:?}, {c:?} at {at}");
        }
    }
}

/// The operations that need only comparison, as fi_atomic(3) states them.
fn select<T: Copy + PartialOrd>(op: AtomicOp, [zero, one]: [T; 2], target: T, operand: T, compare: T) -> T {
    let pick = |condition| if condition { operand } else { target };
    let number = |condition| if condition { one } else { zero };
    match op {
        Min => pick(operand < target),
        Max => pick(operand > target),
        LogicalOr => number(target != zero || operand != zero),
        LogicalAnd => number(target != zero && operand != zero),
        LogicalXor => number((target != zero) != (operand != zero)),
        Read => target,
        Write => operand,
        SwapIfEqual => pick(compare == target),
        SwapIfNotEqual => pick(compare != target),
        SwapIfLessOrEqual => pick(compare <= target),
        SwapIfLess => pick(compare < target),
        SwapIfGreaterOrEqual => pick(compare >= target),
        SwapIfGreater => pick(compare > target),
        _ => panic!("{op:?} is arithmetic"),
    }
}

#[test]
fn integers_wrap_and_compare_by_their_sign() {
    macro_rules! check {
        ($($datatype:ident $type:ty),*) => {$(
            for atomic in valid($datatype) {
                let values = [0, 1, 0x5a, <$type>::MAX, !0, <$type>::MIN + 6];
                check_all::<$type>(atomic, &values, |v| v.to_ne_bytes().to_vec(), |t, o, c| match atomic.op {
                    Sum => t.wrapping_add(o),
                    Difference => t.wrapping_sub(o),
                    Product => t.wrapping_mul(o),
                    BitOr => t | o,
                    BitAnd => t & o,
                    BitXor => t ^ o,
                    MaskedSwap => (o & c) | (t & !c),
                    op => select(op, [0, 1], t, o, c),
                });
            }
        )*};
    }
    check!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, I128 i128, U128 u128);
}

/// The value of a finite 8-bit float with `mantissa` bits.
fn float8(bits: u8, mantissa: i32) -> f64 {
    let (exponent, fraction) = (i32::from(bits & 0x7f) >> mantissa, i32::from(bits) & ((1 << mantissa) - 1));
    let significand = fraction + if exponent > 0 { 1 << mantissa } else { 0 };
    let bias = (1 << (6 - mantissa)) - 1;
    f64::from(significand) * 2f64.powi(exponent.max(1) - bias - mantissa) * if bits > 0x7f { -1.0 } else { 1.0 }
}

fn nearest_float8(value: f64, mantissa: i32) -> u8 {
    let rank = |bits: u8| ((float8(bits, mantissa) - value.abs()).abs().to_bits(), bits & 1);
    (0..0x78).min_by_key(|&bits| rank(bits)).unwrap() | u8::from(value.is_sign_negative()) << 7
}

/// A zero or a normal `f64` as a `long double`.
fn long_double(value: f64) -> u128 {
    let bits = u128::from(value.to_bits());
    let (sign, exponent, fraction) = (bits >> 63, bits >> 52 & 0x7ff, bits & ((1 << 52) - 1));
    let (exponent, unit) = if exponent == 0 { (0, 0) } else { (exponent + 16383 - 1023, 1) };
    if cfg!(target_arch = "x86_64") {
        sign << 79 | exponent << 64 | unit << 63 | fraction << 11
    } else {
        sign << 127 | exponent << 112 | fraction << 60
    }
}

fn encode(datatype: Datatype, value: f64) -> Vec<u8> {
    match datatype {
        F32 | ComplexF32 => (value as f32).to_ne_bytes().to_vec(),
        F64 | ComplexF64 => value.to_ne_bytes().to_vec(),
        F16 => half::f16::from_f64(value).to_ne_bytes().to_vec(),
        Bf16 => half::bf16::from_f64(value).to_ne_bytes().to_vec(),
        F8E4M3 => vec![nearest_float8(value, 3)],
        F8E5M2 => vec![nearest_float8(value, 2)],
        _ => long_double(value).to_ne_bytes().to_vec(),
    }
}

#[test]
fn floats_round_to_nearest() {
    for atomic in [F32, F64, LongDouble, F16, Bf16, F8E4M3, F8E5M2].into_iter().flat_map(valid) {
        let reference = |t: f64, o, c| match atomic.op {
            Sum => t + o,
            Difference => t - o,
            Product => t * o,
            op => select(op, [0.0, 1.0], t, o, c),
        };
        check_all(atomic, &[0.0, -0.0, 0.09375, -1.75, 14.0], |value| encode(atomic.datatype, value), reference);
    }
}

#[test]
fn complex_numbers_multiply_and_compare_in_both_parts() {
    for atomic in [ComplexF32, ComplexF64, ComplexLongDouble].into_iter().flat_map(valid) {
        let reference = |t: (f64, f64), o: (f64, f64), c| match atomic.op {
            Sum => (t.0 + o.0, t.1 + o.1),
            Difference => (t.0 - o.0, t.1 - o.1),
            Product => (t.0 * o.0 - t.1 * o.1, t.0 * o.1 + t.1 * o.0),
            op => select(op, [(0.0, 0.0), (1.0, 0.0)], t, o, c),
        };
        let both = |(re, im)| [encode(atomic.datatype, re), encode(atomic.datatype, im)].concat();
        check_all(atomic, &[(0.0, 0.0), (0.0, 2.5), (-3.0, 2.5), (-3.0, 0.0)], both, reference);
    }
}

#[test]
fn a_nan_is_true_and_equals_nothing() {
    for atomic in valid(F64).filter(|atomic| !matches!(atomic.op, Sum | Difference | Product)) {
        check_all(atomic, &[f64::NAN, 0.0, 2.0], |v| encode(F64, v), |t, o, c| select(atomic.op, [0.0, 1.0], t, o, c));
    }
}

#[test]
fn a_long_double_has_more_precision_than_a_double() {
    let (one, tiny) = (encode(LongDouble, 1.0), encode(LongDouble, 2f64.powi(-60)));
    let target = Target::new(0);
    let sum = target.run(0, Atomic { op: Sum, datatype: LongDouble }, &one, &tiny, &[]);
    assert_eq!(target.run(0, Atomic { op: Difference, datatype: LongDouble }, &sum, &one, &[]), tiny);
}

#[test]
fn any_bit_pattern_is_a_safe_operand() {
    let mut state = 1u64;
    let mut noise = |len| -> Vec<u8> {
        let mut next = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            [0, 0xff, 0x7f, 0x80, (state >> 40) as u8][(state >> 48) as usize % 5]
        };
        (0..len).map(|_| next()).collect()
    };
    let target = Target::new(0);
    for atomic in Datatype::ALL.iter().copied().flat_map(valid) {
        for _ in 0..40 {
            target.run(0, atomic, &noise(128), &noise(128), &noise(128));
        }
    }
}

#[test]
fn only_valid_operations_come_off_the_wire() {
    let decoded: Vec<_> = (0..=u16::MAX).filter_map(|bits| Some((bits, Atomic::from_bits(bits)?))).collect();
    assert!(decoded.iter().all(|(bits, atomic)| atomic.to_bits() == *bits));
    // Ten integers with every operation, seven floats without the bitwise four, three complex also without order.
    assert_eq!(decoded.len(), 10 * 20 + 7 * 16 + 3 * 10);
}

#[test]
fn racing_additions_lose_nothing() {
    for (datatype, at) in [(U64, 0), (U64, 3), (U16, 2), (U128, 16)] {
        let (target, atomic) = (Target::new(0), Atomic { op: Sum, datatype });
        let number = |value: u128| value.to_le_bytes()[..atomic.size()].to_vec();
        let add = || {
            let mut cache = target.cache();
            (0..10_000).for_each(|_| cache.atomic(0, at, atomic, 1, &number(1), &[], None).unwrap());
        };
        std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(add))));
        let mut total = Vec::new();
        target.cache().atomic(0, at, Atomic { op: Read, datatype }, 1, &[], &[], Some(&mut total)).unwrap();
        assert_eq!(total, number(30_000), "{datatype:?} at {at}");
    }
}
