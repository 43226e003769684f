//! Behaviour that Intel's manual allows and only some CPUs show, or show only under load. Tests switch it on.

use std::sync::OnceLock;

static CHOSEN: OnceLock<Variants> = OnceLock::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Variants {
    /// The unit's internal buffer overflows now and then.
    pub overflow: bool,
    /// A TNT packet holds up to 47 outcomes in place of 6.
    pub long_tnt: bool,
    /// A TIP waits until the TNT packet that is being filled goes out.
    pub deferred_tips: bool,
}

impl Variants {
    /// Reads names that `+` joins, since QEMU splits a plugin's options at commas.
    fn parse(names: &[u8]) -> Option<Self> {
        let mut variants = Self::default();
        for name in names.split(|&byte| byte == b'+') {
            match name {
                b"overflow" => variants.overflow = true,
                b"long-tnt" => variants.long_tnt = true,
                b"deferred-tips" => variants.deferred_tips = true,
                _ => return None,
            }
        }
        Some(variants)
    }

    pub fn chosen() -> Self {
        CHOSEN.get().copied().unwrap_or_default()
    }
}

/// Takes the value of the plugin's option `packets`, and returns whether it is valid.
pub fn choose(names: &[u8]) -> bool {
    Variants::parse(names).is_some_and(|variants| CHOSEN.set(variants).is_ok())
}
