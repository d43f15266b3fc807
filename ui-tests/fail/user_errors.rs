//! An error in the user's code is reported at the same span as without the attribute.

#![deny(unused)]

use std::io::Result;

use retry_runtime::retry_transient;

#[retry_transient(classify = io)]
async fn wrong_type(name: String) -> Result<u32> {
    Ok(name) // error
}

#[retry_transient(classify = io)]
async fn no_tail() -> Result<u32> { // error
    let _ = 7;
}

#[retry_transient(classify = io)]
async fn unused_argument(name: String) -> Result<()> { // error
    let total = 0; // error
    Ok(())
}

#[retry_transient(classify = io)]
async fn needless_mut(mut name: String) -> Result<usize> { // error
    Ok(name.len())
}

fn main() {
    drop((wrong_type(String::new()), no_tail(), unused_argument(String::new()), needless_mut(String::new())));
}
