//! `#[non_idempotent]` functions, which the cases in `fail/` and `pass/` call across a crate boundary.

use std::io;

use retry_runtime::non_idempotent;

/// An async write.
#[non_idempotent]
pub async fn charge() -> io::Result<()> {
    Ok(())
}

/// A synchronous write.
#[non_idempotent]
pub fn print_label() {}

/// A write through a transaction.
#[non_idempotent(transactional)]
pub async fn debit<T>(_tx: &mut T) -> io::Result<()> {
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::PathBuf;

    fn list_failing_cases() -> Vec<PathBuf> {
        let paths = fs::read_dir("fail").unwrap().map(|entry| entry.unwrap().path());
        let cases: Vec<_> = paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect();
        assert!(!cases.is_empty(), "fail/ contains no `.rs` file");
        cases
    }
    /// Returns the line number of the primary span of `diagnostic`.
    fn parse_line_number(diagnostic: &str) -> usize {
        diagnostic.split_once("--> ").unwrap().1.split(':').nth(1).unwrap().parse().unwrap()
    }

    #[test]
    fn errors_match_snapshots_and_corrected_cases_compile() {
        let cases = trybuild::TestCases::new();
        cases.compile_fail("fail/*.rs");
        // A `pass` case also makes trybuild run `cargo build` instead of `cargo check`, which would not
        // evaluate the const assertion in `fail/base_above_cap.rs`.
        cases.pass("pass/main.rs");
    }

    #[test]
    fn each_annotated_line_has_exactly_one_error() {
        for case in list_failing_cases() {
            let source = fs::read_to_string(&case).unwrap();
            let annotated = source.lines().zip(1..).filter(|(line, _)| line.ends_with("// error"));
            let expected_lines: Vec<usize> = annotated.map(|(_, line_number)| line_number).collect();

            let snapshot = format!("\n{}", fs::read_to_string(case.with_extension("stderr")).unwrap());
            let mut errors: Vec<_> = snapshot.split("\nerror").skip(1).collect();
            // rustc repeats the guard's error at each use of a `#[non_idempotent]` function's future.
            errors.dedup_by(|error, previous| {
                error.contains("__private::guard") && parse_line_number(error) == parse_line_number(previous)
            });
            let mut actual_lines: Vec<_> = errors.into_iter().map(parse_line_number).collect();
            actual_lines.sort_unstable();

            assert_eq!(actual_lines, expected_lines, "{case:?}");
        }
    }

    #[test]
    fn each_failing_case_has_a_corrected_version() {
        let main = fs::read_to_string("pass/main.rs").unwrap();
        for case in list_failing_cases() {
            let declaration = format!("mod {};", case.file_stem().unwrap().display());
            assert!(main.lines().any(|line| line == declaration), "pass/main.rs is missing `{declaration}`");
        }
    }
}
