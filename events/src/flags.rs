//! Names the bits of a number.

/// The flags that are set in a value, as `A|B|0x40`, or `None` if no name fits.
///
/// Each bit goes to the first name that covers it, so a name for several bits must come before the names of its parts.
pub(crate) fn flag_names<'a>(value: u64, flags: impl Iterator<Item = (&'a str, u64)>) -> Option<String> {
    let mut left = value;
    let mut names = Vec::new();
    for (name, bits) in flags {
        if bits != 0 && left & bits == bits {
            names.push(name);
            left &= !bits;
        }
    }
    let rest = if left == 0 { String::new() } else { format!("|{left:#x}") };
    (!names.is_empty()).then(|| names.join("|") + &rest)
}
