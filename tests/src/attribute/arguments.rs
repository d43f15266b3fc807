//! Each function here fails twice, and every attempt must see the caller's original arguments.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use retry_runtime::retry_transient;

use crate::support::{Count, assert_send};

struct NotClone(u32);

#[derive(Debug, Default)]
struct CountsClones(Count);

impl Clone for CountsClones {
    fn clone(&self) -> Self {
        self.0.increment();
        Self(self.0.clone())
    }
}

#[tokio::test(start_paused = true)]
async fn owned_and_mut_arguments_are_reset_for_each_attempt() {
    #[retry_transient(classify = io)]
    async fn read(
        calls: &Count,
        name: String,
        mut tags: Vec<String>,
        mut n: u32,
        mut text: &str,
    ) -> io::Result<String> {
        tags.push(name);
        n += 1;
        text = &text[1..];
        calls.fail_twice()?;
        Ok(format!("{tags:?} {n} {text}"))
    }
    #[retry_transient(classify = io)]
    async fn inline(calls: &Count, mut n: u32) -> io::Result<u32> {
        n += 1;
        calls.fail_twice().map(|()| n)
    }
    assert_eq!(
        assert_send(read(&Count::default(), "b".into(), vec!["a".into()], 0, "xyz")).await.unwrap(),
        r#"["a", "b"] 1 yz"#
    );
    assert_eq!(inline(&Count::default(), 0).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn destructured_and_unused_arguments_are_reset_for_each_attempt() {
    struct Point {
        x: u32,
        name: String,
    }
    #[retry_transient(classify = io)]
    async fn read(
        (calls, mut a): (Count, String),
        Point { mut x, name }: Point,
        &[b, _]: &[u8; 2],
        _: NotClone,
        _unused: NotClone,
    ) -> io::Result<String> {
        a.push('!');
        x += 1;
        calls.fail_twice()?;
        Ok(a + &name + &format!("{x}{b}"))
    }
    let point = Point { x: 1, name: "p".into() };
    assert_eq!(
        assert_send(read((Count::default(), "a".into()), point, &[7, 8], NotClone(0), NotClone(0))).await.unwrap(),
        "a!p27"
    );
}

#[tokio::test(start_paused = true)]
async fn ref_mut_bindings_are_reset_unless_they_borrow_from_the_caller() {
    #[retry_transient(classify = io)]
    async fn read(
        calls: Count,
        (a, ref mut b): (u8, u8),
        (ref mut name,): (String,),
        &mut (c, ref mut borrowed): &mut (u8, u8),
    ) -> io::Result<String> {
        *b += a;
        *borrowed += c;
        name.push('!');
        calls.fail_twice().map(|()| format!("{name}{b}"))
    }
    let mut pair = (1, 0);
    assert_eq!(assert_send(read(Count::default(), (1, 2), ("n".into(),), &mut pair)).await.unwrap(), "n!3");
    assert_eq!(pair, (1, 3));
}

#[tokio::test(start_paused = true)]
async fn only_moved_fields_are_cloned() {
    struct Request {
        moved: CountsClones,
        borrowed: CountsClones,
        secret: NotClone,
    }
    #[retry_transient(classify = io)]
    async fn read(calls: Count, request: Request) -> io::Result<u32> {
        drop(request.moved);
        calls.fail_twice()?;
        Ok(request.secret.0 + request.borrowed.0.get())
    }
    let (moved, borrowed) = (Count::default(), Count::default());
    let request =
        Request { moved: CountsClones(moved.clone()), borrowed: CountsClones(borrowed.clone()), secret: NotClone(5) };
    assert_eq!(read(Count::default(), request).await.unwrap(), 5);
    assert_eq!((moved.get(), borrowed.get()), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn mutable_references_keep_their_changes() {
    trait Meter: Send {
        fn tick(&mut self) -> u32;
    }
    impl Meter for u32 {
        fn tick(&mut self) -> u32 {
            *self += 1;
            *self
        }
    }
    #[retry_transient(classify = io)]
    async fn inline(calls: &Count, meter: &mut u32) -> io::Result<()> {
        let moved = meter;
        moved.tick();
        calls.fail_twice()
    }
    #[retry_transient(classify = io)]
    async fn owning<M: Meter>(
        calls: Count,
        name: String,
        a: &mut M,
        b: &mut impl Meter,
        c: &mut dyn Meter,
        (d, _): &mut (u32, u32),
    ) -> io::Result<String> {
        let ticks = [a.tick(), b.tick(), c.tick(), d.tick()];
        tokio::task::yield_now().await;
        calls.fail_twice()?;
        Ok(name + &format!("{ticks:?}"))
    }
    #[retry_transient(classify = io, idempotent)]
    async fn declared_idempotent(calls: &Count, mut seen: &mut [u8], log: &mut Vec<u8>) -> io::Result<()> {
        seen = &mut seen[1..];
        log.push(seen.len() as u8);
        calls.fail_twice()
    }
    let (mut meter, mut log) = (0, Vec::new());
    assert_send(inline(&Count::default(), &mut meter)).await.unwrap();
    assert_eq!(
        assert_send(owning(Count::default(), "n".into(), &mut meter, &mut 0, &mut 0, &mut (1, 0))).await.unwrap(),
        "n[6, 3, 3, 4]"
    );
    declared_idempotent(&Count::default(), &mut [0; 3], &mut log).await.unwrap();
    assert_eq!(log, [2, 2, 2]);
}

#[derive(Clone, Default)]
struct Repo {
    calls: Count,
    name: String,
}

impl Repo {
    #[retry_transient(classify = io)]
    async fn by_reference(&self) -> io::Result<&str> {
        self.calls.fail_twice()?;
        Ok(&self.name)
    }

    #[retry_transient(classify = io)]
    async fn by_mutable_reference(&mut self) -> io::Result<()> {
        self.name.push('m');
        self.calls.fail_twice()
    }

    #[retry_transient(classify = io, on_retry = |_| assert!(!self.name.is_empty()))]
    async fn by_mutable_reference_and_owning(&mut self, suffix: String) -> io::Result<String> {
        use std::fmt::{self};
        struct Inner(String);
        impl fmt::Display for Inner {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
        let _: &self::Repo = self;
        self.name.push('m');
        self.calls.fail_twice()?;
        Ok(format!("{}{}", self.name, Inner(suffix)))
    }

    #[retry_transient(classify = io)]
    async fn by_value(self) -> io::Result<String> {
        self.calls.fail_twice()?;
        Ok(self.name)
    }

    #[retry_transient(classify = io)]
    async fn by_mutable_value(mut self) -> io::Result<Self> {
        self.name.push('m');
        self.calls.fail_twice()?;
        Ok(self)
    }

    #[retry_transient(classify = io)]
    async fn in_an_arc(self: Arc<Self>) -> io::Result<Arc<Self>> {
        self.calls.fail_twice()?;
        Ok(self)
    }
}

#[tokio::test(start_paused = true)]
async fn every_receiver_type_is_retried() {
    let repo = || Repo { name: "r".into(), ..Repo::default() };
    assert_eq!(assert_send(repo().by_reference()).await.unwrap(), "r");
    let mut changed = repo();
    assert_send(changed.by_mutable_reference()).await.unwrap();
    assert_eq!(changed.name, "rmmm");
    assert_eq!(assert_send(repo().by_mutable_reference_and_owning("!".into())).await.unwrap(), "rmmm!");
    assert_eq!(assert_send(repo().by_value()).await.unwrap(), "r");
    assert_eq!(assert_send(repo().by_mutable_value()).await.unwrap().name, "rm");
    assert_eq!(assert_send(Arc::new(repo()).in_an_arc()).await.unwrap().calls.get(), 3);
}

#[tokio::test(start_paused = true)]
async fn generics_lifetimes_and_impl_trait_are_preserved() {
    #[retry_transient(max = N, classify = io)]
    async fn read<'a, T, const N: u32>(
        calls: &Count,
        items: &'a [T],
        owned: T,
        name: impl Into<String> + Clone,
        key: impl AsRef<str>,
    ) -> io::Result<(&'a T, impl Display)>
    where
        T: Clone + Display,
    {
        calls.fail_twice()?;
        Ok((&items[0], format!("{owned}{}{}", name.into(), key.as_ref())))
    }
    let calls = Count::default();
    let (first, text) = assert_send(read::<_, 2>(&calls, &[1], 2, "n", "k")).await.unwrap();
    assert_eq!(format!("{first}{text}"), "12nk");
}

#[tokio::test(start_paused = true)]
async fn cfg_attributes_on_parameters_are_preserved() {
    #[retry_transient(classify = io)]
    async fn read(
        calls: Count,
        #[cfg(not(test))] mut gone: Missing,
        #[cfg(not(test))] borrowed: &mut Missing,
        #[cfg(test)] mut kept: String,
    ) -> io::Result<String> {
        #[cfg(not(test))]
        gone.take(borrowed);
        kept.push('!');
        calls.fail_twice().map(|()| kept)
    }
    assert_eq!(read(Count::default(), "k".into()).await.unwrap(), "k!");
}
