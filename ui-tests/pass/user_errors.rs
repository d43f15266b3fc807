use std::io::Result;

use retry_runtime::retry_transient;

#[retry_transient(classify = io)]
async fn wrong_type(name: String) -> Result<u32> {
    Ok(name.len() as u32)
}

#[retry_transient(classify = io)]
async fn no_tail() -> Result<u32> {
    Ok(7)
}

#[retry_transient(classify = io)]
async fn unused_argument(_name: String) -> Result<()> {
    let _total = 0;
    Ok(())
}

#[retry_transient(classify = io)]
async fn needless_mut(name: String) -> Result<usize> {
    Ok(name.len())
}

pub fn main() {
    drop((wrong_type(String::new()), no_tail(), unused_argument(String::new()), needless_mut(String::new())));
}
