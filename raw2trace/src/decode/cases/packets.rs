//! Packets from their names, with the layouts in Intel's manual. This shares nothing with ptrec's own reader and
//! writer.
//!
//! | Item | Packet |
//! |---|---|
//! | `psb`, `psbend`, `ovf`, `pad` | |
//! | `tnt TNT`, `long-tnt TNT` | a letter for each bit, oldest first |
//! | `tip 1000`, `fup 1000`, `tip.pge 1000`, `tip.pgd 1000` | with all 64 bits of the address |
//! | `tip low16 1000`, `tip low32 1000`, `tip low48 1000` | with only the low bits, which replace those of the last IP |
//! | `tip signed48 1000` | with 48 bits, which are sign-extended |
//! | `tip.pgd` | without an address |
//! | `mode.exec 64`, `mode.exec 32` | |
//! | `mode.tsx begin`, `mode.tsx commit`, `mode.tsx abort` | |
//! | `ptw 2a` | with 4 bytes of payload, and no FUP |

pub fn number(text: &str) -> u64 {
    u64::from_str_radix(text, 16).unwrap_or_else(|_| panic!("`{text}` is no hexadecimal number"))
}

pub fn encode(packet: &str) -> Vec<u8> {
    match packet.split_whitespace().collect::<Vec<_>>()[..] {
        ["psb"] => [0x02, 0x82].repeat(8),
        ["psbend"] => vec![0x02, 0x23],
        ["ovf"] => vec![0x02, 0xf3],
        ["pad"] => vec![0x00],
        ["tnt", bits] if bits.len() <= 6 => vec![(tnt_payload(bits) << 1) as u8],
        ["long-tnt", bits] if bits.len() <= 47 => {
            [&[0x02, 0xa3], &tnt_payload(bits).to_le_bytes()[..6]].concat()
        }
        ["tip", ref address @ ..] => with_ip(0x0d, address),
        ["tip.pge", ref address @ ..] => with_ip(0x11, address),
        ["tip.pgd", ref address @ ..] => with_ip(0x01, address),
        ["fup", ref address @ ..] => with_ip(0x1d, address),
        ["mode.exec", "64"] => vec![0x99, 0x01],
        ["mode.exec", "32"] => vec![0x99, 0x02],
        ["mode.tsx", "commit"] => vec![0x99, 0x20],
        ["mode.tsx", "begin"] => vec![0x99, 0x21],
        ["mode.tsx", "abort"] => vec![0x99, 0x22],
        ["ptw", value] => [&[0x02, 0x12], &number(value).to_le_bytes()[..4]].concat(),
        _ => panic!("`{packet}` is no packet"),
    }
}

/// The bits, below a stop bit.
fn tnt_payload(letters: &str) -> u64 {
    letters.chars().fold(1, |payload, letter| match letter {
        'T' => payload << 1 | 1,
        'N' => payload << 1,
        _ => panic!("`{letter}` is neither T nor N"),
    })
}

/// The top three bits of the header, which the manual calls IPBytes, say how the address is compressed.
fn with_ip(header: u8, address: &[&str]) -> Vec<u8> {
    let (ip_bytes, length) = match address {
        [] => return vec![header],
        ["low16", _] => (1, 2),
        ["low32", _] => (2, 4),
        ["signed48", _] => (3, 6),
        ["low48", _] => (4, 6),
        [_] => (6, 8),
        _ => panic!("{address:?} is no address"),
    };
    [&[header | ip_bytes << 5], &number(address[address.len() - 1]).to_le_bytes()[..length]].concat()
}
