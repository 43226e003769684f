//! Points at which the tests can make the supervisor panic. Release builds have none.

/// Panics if `PTREC_TEST_PANIC` is `NAME:N`, from the Nth time on that the point with this name is reached.
#[cfg(debug_assertions)]
pub fn panic_point(name: &str) {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    static WANTED: LazyLock<Option<(String, u64)>> = LazyLock::new(|| {
        let setting = std::env::var("PTREC_TEST_PANIC").ok()?;
        let (name, count) = setting.split_once(':')?;
        Some((name.to_owned(), count.parse().ok()?))
    });
    static VISITS: AtomicU64 = AtomicU64::new(0);

    if let Some((_, first)) = WANTED.as_ref().filter(|(wanted, _)| wanted == name) {
        assert!(VISITS.fetch_add(1, Relaxed) + 1 < *first, "a test has asked for this panic");
    }
}

#[cfg(not(debug_assertions))]
pub fn panic_point(_name: &str) {}
