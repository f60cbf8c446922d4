//! Decodes the x86-64 instruction that stored to a UAR page.
//!
//! The fault gives the address, so only the source and the instruction's length are needed. Doing
//! the store by hand costs one signal, and leaves no moment at which the page is open to others.

use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use libc::ucontext_t;

#[derive(Debug, PartialEq)]
enum Source {
    General(usize),
    Vector(usize),
    /// Bytes 8 to 15 of a vector register.
    VectorHigh(usize),
    Immediate(i32),
}

#[derive(Debug, PartialEq)]
struct Store {
    source: Source,
    width: usize,
}

/// What the prefixes say, whichever of the three encodings carried them.
#[derive(Default)]
struct Prefixes {
    /// 0x66, 0xf3, 0xf2 or nothing.
    selector: u8,
    wide: bool,
    /// The bits of the register number above the three in the operand byte.
    register: usize,
    vector_width: usize,
    /// 0 for one-byte opcodes, 1 for those after 0x0f, 3 for those after 0x0f 0x3a.
    map: u8,
}

/// Consumes the prefixes and the opcode.
fn opcode(next: &mut impl FnMut() -> u8) -> Option<(Prefixes, u8)> {
    let selector = |bits: u8| [0, 0x66, 0xf3, 0xf2][usize::from(bits & 3)];
    let mut p = Prefixes { vector_width: 16, ..Prefixes::default() };
    loop {
        match next() {
            // Segment overrides, which assemblers use as padding.
            0x2e | 0x3e => {}
            byte @ (0x66 | 0xf2 | 0xf3) => p.selector = byte,
            rex @ 0x40..=0x4f => (p.wide, p.register) = (rex & 8 != 0, usize::from(rex & 4) << 1),
            vex @ (0xc4 | 0xc5) => {
                let first = next();
                let last = if vex == 0xc4 { next() } else { first & 0x7f };
                p.map = if vex == 0xc4 { first & 0x1f } else { 1 };
                p.register = usize::from(!first & 0x80) >> 4;
                (p.wide, p.selector) = (last & 0x80 != 0, selector(last));
                p.vector_width = 16 << (last >> 2 & 1);
                return Some((p, next()));
            }
            0x62 => {
                let (first, second, third) = (next(), next(), next());
                p.map = first & 7;
                p.register = usize::from(!first & 0x80) >> 4 | usize::from(!first & 0x10);
                (p.wide, p.selector) = (second & 0x80 != 0, selector(second));
                p.vector_width = 16 << (third >> 5 & 3);
                let unmasked = third & 7 == 0;
                return unmasked.then(|| (p, next()));
            }
            0x0f if p.map == 0 => p.map = 1,
            0x3a if p.map == 1 => return Some((Prefixes { map: 3, ..p }, next())),
            byte => return Some((p, byte)),
        }
    }
}

/// Consumes one instruction, if it is a plain store of four bytes or more.
fn decode(mut next: impl FnMut() -> u8) -> Option<Store> {
    let (p, opcode) = opcode(&mut next)?;
    let operand = next();
    let (mode, register) = (operand >> 6, p.register | usize::from(operand >> 3 & 7));
    let base = if operand & 7 == 4 { next() } else { operand } & 7;
    let displacement = match (mode, base) {
        (0, 5) | (2, _) => 4,
        (0, _) => 0,
        (1, _) => 1,
        _ => return None,
    };
    for _ in 0..displacement {
        next();
    }
    let word = if p.wide { 8 } else { 4 };
    let (source, width) = match (p.map, opcode, p.selector) {
        // mov, movnti
        (0, 0x89, 0) | (1, 0xc3, 0) => (Source::General(register), word),
        (0, 0xc7, 0) => (Source::Immediate(i32::from_le_bytes([(); 4].map(|()| next()))), word),
        // movups, movaps, movntps and their doubles; movdqa, movdqu, movntdq
        (1, 0x11 | 0x29 | 0x2b, 0 | 0x66) | (1, 0x7f, 0x66 | 0xf2 | 0xf3) | (1, 0xe7, 0x66) => {
            (Source::Vector(register), p.vector_width)
        }
        // movsd, movlps, movq
        (1, 0x11, 0xf2) | (1, 0x13, 0 | 0x66) | (1, 0xd6, 0x66) => (Source::Vector(register), 8),
        (1, 0x7e, 0x66) => (Source::Vector(register), word),
        // movhps
        (1, 0x17, 0 | 0x66) => (Source::VectorHigh(register), 8),
        // pextrq
        (3, 0x16, 0x66) if p.wide => match next() & 1 {
            0 => (Source::Vector(register), 8),
            _ => (Source::VectorHigh(register), 8),
        },
        _ => return None,
    };
    Some(Store { source, width })
}

/// The first `width` bytes of a vector register, from the XSAVE area of a signal frame.
///
/// # Safety
/// `area` is that of a signal frame, on a processor that has a register of this number and width.
unsafe fn vector(area: *const u8, register: usize, width: usize) -> Vec<u8> {
    const XMM: usize = 160;
    const COMPONENTS_IN_USE: usize = 512;
    // CPUID is slow in a virtual machine.
    static OFFSETS: LazyLock<[usize; 8]> =
        LazyLock::new(|| std::array::from_fn(|i| __cpuid_count(0xd, i as u32).ebx as usize));
    // The state component, offset and length of each part of the register.
    let parts = match register {
        0..16 => vec![
            (1, XMM + register * 16, 16),
            (2, OFFSETS[2] + register * 16, 16),
            (6, OFFSETS[6] + register * 32, 32),
        ],
        _ => vec![(7, OFFSETS[7] + (register - 16) * 64, 64)],
    };
    let mut bytes = Vec::with_capacity(64);
    for (component, offset, length) in parts {
        if bytes.len() >= width {
            break;
        }
        // SAFETY: the frame holds every component of a register that the program just used.
        unsafe {
            // A component in its initial state is all zeros, and is not written to the frame.
            if component == 1 || *area.add(COMPONENTS_IN_USE) & 1 << component != 0 {
                bytes.extend(std::slice::from_raw_parts(area.add(offset), length));
            } else {
                bytes.resize(bytes.len() + length, 0);
            }
        }
    }
    bytes.truncate(width);
    bytes
}

/// The bytes that the faulting instruction would have stored. The thread resumes after it.
///
/// # Safety
/// `context` is the one that the kernel passed to a handler for a fault on a data access.
pub unsafe fn skip_store(context: &mut ucontext_t) -> Option<Vec<u8>> {
    use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI, REG_RSP};
    const LOW: [i32; 8] = [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
    let machine = &mut context.uc_mcontext;
    let mut at = machine.gregs[libc::REG_RIP as usize];
    let Store { source, width } = decode(|| {
        at += 1;
        // SAFETY: the processor has just fetched this instruction.
        unsafe { *((at - 1) as *const u8) }
    })?;
    // SAFETY: the instruction that names the register was valid on this processor.
    let vector = |register, width| unsafe { vector(machine.fpregs.cast(), register, width) };
    let bytes = match source {
        Source::General(register) => {
            let slot = LOW.get(register).map_or_else(|| REG_R8 + register as i32 - 8, |&slot| slot);
            machine.gregs.get(slot as usize)?.to_le_bytes()[..width].to_vec()
        }
        Source::Immediate(value) => i64::from(value).to_le_bytes()[..width].to_vec(),
        Source::Vector(register) => vector(register, width),
        Source::VectorHigh(register) => vector(register, 16).split_off(8),
    };
    machine.gregs[libc::REG_RIP as usize] = at;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::Source::{General, Immediate, Vector, VectorHigh};
    use super::*;

    /// Decodes `code`, and checks that a store takes exactly all of it.
    fn decoded(code: &[u8]) -> Option<(Source, usize)> {
        let mut bytes = code.iter();
        let store = decode(|| *bytes.next().unwrap())?;
        assert_eq!(bytes.len(), 0, "{code:02x?} was cut short");
        Some((store.source, store.width))
    }

    #[test]
    fn stores_yield_their_source_and_width() {
        for (code, source, width) in [
            (&b"\x48\x89\x07"[..], General(0), 8),        // mov [rdi], rax
            (b"\x4d\x89\x4c\x24\x08", General(9), 8),     // mov [r12+8], r9
            (b"\x89\x8f\x00\x08\x00\x00", General(1), 4), // mov [rdi+0x800], ecx
            (b"\x48\x0f\xc3\x17", General(2), 8),         // movnti [rdi], rdx
            (b"\x48\xc7\x07\xfe\xff\xff\xff", Immediate(-2), 8), // mov qword [rdi], -2
            (b"\x44\x0f\x29\x47\x10", Vector(8), 16),     // movaps [rdi+16], xmm8
            (b"\x66\x0f\xd6\x0f", Vector(1), 8),          // movq [rdi], xmm1
            (b"\x0f\x17\x0f", VectorHigh(1), 8),          // movhps [rdi], xmm1
            (b"\x66\x48\x0f\x3a\x16\x07\x01", VectorHigh(0), 8), // pextrq [rdi], xmm0, 1
            (b"\xc5\xfd\x7f\x5f\x20", Vector(3), 32),     // vmovdqa [rdi+32], ymm3
            (b"\xc4\x41\x7e\x7f\x10", Vector(10), 32),    // vmovdqu [r8], ymm10
            (b"\x62\xe1\xfe\x48\x7f\x0f", Vector(17), 64), // vmovdqu64 [rdi], zmm17
        ] {
            assert_eq!(decoded(code), Some((source, width)), "{code:02x?}");
        }
    }

    #[test]
    fn loads_and_narrow_or_masked_stores_are_not_understood() {
        for code in
            [&b"\x48\x8b\x07"[..], b"\x88\x07", b"\x66\x89\x07", b"\x62\xf1\xfe\x49\x7f\x07"]
        {
            assert_eq!(decoded(code), None, "{code:02x?}");
        }
    }
}
