//! Atomic operations: their names, their arithmetic, and how they are kept atomic.

mod arithmetic;
mod target;

use selvedge_base::error::{Error, Result};

use crate::Rights;

/// Declares an enum with a list of its variants, so that a variant's number finds it again.
macro_rules! listed {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            /// Every variant, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }
    };
}

listed! {
    /// What happens to each element of the target.
    AtomicOp {
        /// Takes the operand if that is smaller.
        Min,
        /// Takes the operand if that is greater.
        Max,
        /// Adds the operand. Integers wrap.
        Sum,
        /// Multiplies by the operand. Integers wrap.
        Product,
        /// Becomes 1 if either is not zero, else 0.
        LogicalOr,
        /// Becomes 1 if neither is zero, else 0.
        LogicalAnd,
        /// Sets the operand's bits.
        BitOr,
        /// Keeps only the operand's bits.
        BitAnd,
        /// Becomes 1 if exactly one is zero, else 0.
        LogicalXor,
        /// Flips the operand's bits.
        BitXor,
        /// Stays as it is.
        Read,
        /// Takes the operand.
        Write,
        /// Takes the operand if `compare == target`.
        SwapIfEqual,
        /// Takes the operand if `compare != target`.
        SwapIfNotEqual,
        /// Takes the operand if `compare <= target`.
        SwapIfLessOrEqual,
        /// Takes the operand if `compare < target`.
        SwapIfLess,
        /// Takes the operand if `compare >= target`.
        SwapIfGreaterOrEqual,
        /// Takes the operand if `compare > target`.
        SwapIfGreater,
        /// Takes those bits of the operand that are set in `compare`.
        MaskedSwap,
        /// Subtracts the operand. Integers wrap.
        Difference,
    }
}

listed! {
    /// The type of an element, in the byte order of the host.
    Datatype {
        /// `i8`.
        I8,
        /// `u8`.
        U8,
        /// `i16`.
        I16,
        /// `u16`.
        U16,
        /// `i32`.
        I32,
        /// `u32`.
        U32,
        /// `i64`.
        I64,
        /// `u64`.
        U64,
        /// `f32`.
        F32,
        /// `f64`.
        F64,
        /// Two `f32`, the real part first.
        ComplexF32,
        /// Two `f64`, the real part first.
        ComplexF64,
        /// C's `long double` on the target: 80 bits in 16 bytes on x86-64, binary128 elsewhere.
        LongDouble,
        /// Two `long double`, the real part first.
        ComplexLongDouble,
        /// `i128`.
        I128,
        /// `u128`.
        U128,
        /// IEEE 754 binary16.
        F16,
        /// bfloat16.
        Bf16,
        /// 8 bits with 4 of exponent. It has no infinity, so an overflow gives NaN.
        F8E4M3,
        /// 8 bits with 5 of exponent.
        F8E5M2,
    }
}

impl Datatype {
    /// The bytes in one element.
    #[inline]
    pub fn size(self) -> usize {
        use Datatype::*;
        match self {
            I8 | U8 | F8E4M3 | F8E5M2 => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 => 8,
            I128 | U128 | ComplexF64 | LongDouble => 16,
            ComplexLongDouble => 32,
        }
    }

    /// Whether it is an integer, and so has bitwise operations.
    #[inline]
    pub fn is_integer(self) -> bool {
        use Datatype::*;
        matches!(self, I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | I128 | U128)
    }

    /// Whether it is complex, and so has no order.
    #[inline]
    pub fn is_complex(self) -> bool {
        matches!(self, Self::ComplexF32 | Self::ComplexF64 | Self::ComplexLongDouble)
    }
}

/// An operation on elements of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Atomic {
    /// What happens to each element.
    pub op: AtomicOp,
    /// The type of the elements.
    pub datatype: Datatype,
}

impl Atomic {
    /// Whether the operation has a meaning for the type.
    #[inline]
    pub fn is_valid(self) -> bool {
        use AtomicOp::*;
        match self.op {
            BitOr | BitAnd | BitXor | MaskedSwap => self.datatype.is_integer(),
            Min | Max | SwapIfLessOrEqual | SwapIfLess | SwapIfGreaterOrEqual | SwapIfGreater => {
                !self.datatype.is_complex()
            }
            _ => true,
        }
    }

    /// The bytes in one element.
    #[inline]
    pub fn size(self) -> usize {
        self.datatype.size()
    }

    /// Whether each element comes with an operand.
    #[inline]
    pub fn has_operand(self) -> bool {
        self.op != AtomicOp::Read
    }

    /// Whether each element comes with a value to compare, or a mask.
    #[inline]
    pub fn has_compare(self) -> bool {
        (AtomicOp::SwapIfEqual as u8..=AtomicOp::MaskedSwap as u8).contains(&(self.op as u8))
    }

    /// What a region must allow. A target that may change needs `WRITE`, and one whose value is fetched `READ`.
    #[inline]
    pub fn rights(self, fetches: bool) -> Rights {
        match (self.has_operand(), fetches) {
            (false, _) => Rights::READ,
            (true, false) => Rights::WRITE,
            (true, true) => Rights::READ | Rights::WRITE,
        }
    }

    /// The form that travels in a frame.
    #[inline]
    pub fn to_bits(self) -> u16 {
        u16::from_le_bytes([self.op as u8, self.datatype as u8])
    }

    /// The valid operation that `bits` stands for.
    #[inline]
    pub fn from_bits(bits: u16) -> Option<Self> {
        let [op, datatype] = bits.to_le_bytes().map(usize::from);
        Some(Self { op: *AtomicOp::ALL.get(op)?, datatype: *Datatype::ALL.get(datatype)? }).filter(|it| it.is_valid())
    }

    /// Checks a request, and returns the bytes in its target.
    #[inline]
    pub fn check(self, count: usize, operand: &[u8], compare: &[u8]) -> Result<usize> {
        if !self.is_valid() {
            return Err(Error::Invalid("the atomic operation has no meaning for this datatype"));
        }
        let len = count.checked_mul(self.size()).ok_or(Error::OutOfBounds)?;
        let fits = |bytes: &[u8], wanted| bytes.len() == if wanted { len } else { 0 };
        if !fits(operand, self.has_operand()) || !fits(compare, self.has_compare()) {
            return Err(Error::Invalid("the operands of an atomic do not match its count"));
        }
        Ok(len)
    }
}
