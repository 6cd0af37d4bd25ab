//! SCTP's checksum, as arithmetic on polynomials over GF(2).
//!
//! A CRC is linear, so what a changed word does to it follows from that word and from how many bytes
//! come after. Polynomials have their bits reflected, as the checksum has: the top bit is x^0.

const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;
/// x^(8 * 2^n), by which 2^n more bytes multiply what came before them.
const POWERS: [u32; u16::BITS as usize] = {
    let (mut powers, mut n) = ([ONE >> 8; u16::BITS as usize], 1);
    while n < powers.len() {
        powers[n] = multiply(powers[n - 1], powers[n - 1]);
        n += 1;
    }
    powers
};

/// With no branch, so that the verifier has one path to walk.
#[inline(always)]
pub const fn multiply(mut this: u32, mut that: u32) -> u32 {
    let (mut product, mut bits) = (0, 0);
    while bits < u32::BITS {
        product ^= that & (this >> 31).wrapping_neg();
        that = that >> 1 ^ POLYNOMIAL & (that & 1).wrapping_neg();
        (this, bits) = (this << 1, bits + 1);
    }
    product
}

/// What flipping these bits of a packet's first word flips in its checksum. The programs pass a
/// `multiply` that is not inlined.
#[inline(always)]
pub fn change(flipped: u32, packet_length: u16, multiply: impl Fn(u32, u32) -> u32) -> u32 {
    let mut change = flipped;
    for (bit, power) in POWERS.into_iter().enumerate() {
        if packet_length >> bit & 1 != 0 {
            change = multiply(change, power);
        }
    }
    change
}

/// Of a whole packet, in little-endian words.
#[inline(always)]
pub fn of<const N: usize>(words: [u32; N], multiply: impl Fn(u32, u32) -> u32) -> u32 {
    let mut remainder = u32::MAX;
    for word in words {
        remainder = multiply(remainder ^ word, POWERS[2]);
    }
    !remainder
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bit_by_bit(bytes: impl Iterator<Item = u8>) -> u32 {
        let step = |crc: u32, _| crc >> 1 ^ if crc & 1 == 0 { 0 } else { POLYNOMIAL };
        !bytes.fold(u32::MAX, |crc, byte| (0..8).fold(crc ^ u32::from(byte), step))
    }

    #[test]
    fn it_gives_the_values_of_rfc_3720() {
        assert_eq!(of([0; 8], multiply), 0x8a91_36aa);
        assert_eq!(of([u32::MAX; 8], multiply), 0x62a8_ab43);
    }

    #[test]
    fn a_changed_first_word_is_mended_at_any_length() {
        for length in [4, 16, 17, 1480, 9000, 32_768, u16::MAX] {
            let rest = (4..length).map(|at| (at ^ at >> 7) as u8);
            let whole =
                |first: u32| bit_by_bit(first.to_le_bytes().into_iter().chain(rest.clone()));
            let (old, new) = (0x1c0f_409c, 0x901f_3930);
            assert_eq!(whole(old) ^ change(old ^ new, length, multiply), whole(new), "{length}");
        }
    }
}
