//! Running the tests, and choosing the driver.

use std::{
    env,
    ffi::{CString, c_char},
    process::{Command, ExitCode, Output},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::Duration,
};

use libloading::Library;
use libtest_mimic::{Arguments, Trial};

use super::Needs;

pub struct Test {
    pub name: String,
    pub needs: Vec<Needs>,
    pub body: Box<dyn FnOnce() + Send>,
}

/// Defines test functions, each with what it needs, and `tests()` to list them.
macro_rules! tests {
    ($($(#[doc = $doc:literal])* #[needs($needs:ident $(, $more:ident)*)] fn $name:ident() $body:block)*) => {
        $($(#[doc = $doc])* fn $name() $body)*

        pub fn tests() -> Vec<Test> {
            vec![$(Test::new(module_path!(), stringify!($name), Needs::$needs, $name)$(.and(Needs::$more))*),*]
        }
    };
}

impl Test {
    pub fn new(
        module: &str,
        name: &str,
        needs: Needs,
        body: impl FnOnce() + Send + 'static,
    ) -> Test {
        let name = format!("{}::{name}", module.trim_start_matches("suite::"));
        Test { name, needs: vec![needs], body: Box::new(body) }
    }

    pub fn and(mut self, needs: Needs) -> Test {
        self.needs.push(needs);
        self
    }
}

/// The tests of a module that does not compile on this system, so that they show as skipped.
#[cfg(not(target_os = "linux"))]
pub fn absent(module: &str, source: &str, needs: Needs) -> Vec<Test> {
    let tests = source.split("#[needs(").skip(1).filter(|rest| !rest.starts_with("Child"));
    let names = tests.map(|rest| rest.split_once("fn ").unwrap().1.split_once('(').unwrap().0);
    Vec::from_iter(names.map(|name| Test::new(module, name, needs, || unreachable!())))
}

static STAND_IN: OnceLock<Library> = OnceLock::new();
static LEAKS_ALLOWED: AtomicBool = AtomicBool::new(false);

pub fn on_stand_in() -> bool {
    STAND_IN.get().is_some()
}

/// Gives the stand-in a command: see `sim_control`.
pub fn sim(command: &str) -> usize {
    let command = CString::new(command).unwrap();
    // SAFETY: this is the function's signature, and the argument is a C string.
    unsafe {
        let control = STAND_IN
            .get()
            .unwrap()
            .get::<unsafe extern "C" fn(*const c_char) -> i64>("sim_control");
        control.unwrap()(command.as_ptr()) as usize
    }
}

/// Excuses this test from the check that it frees all that it took from the driver.
pub fn allow_leaks() {
    LEAKS_ALLOWED.store(true, SeqCst);
}

/// `SUITE_EMULATOR` names the program that runs this one, if the system cannot.
pub fn this_program() -> Command {
    let mut words =
        env::var_os("SUITE_EMULATOR").into_iter().chain([env::current_exe().unwrap().into()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Runs a `Child` in a new process. `SUITE_DRIVER` is a library's path, or `none`.
pub fn child(name: &str, variables: &[(&str, &str)]) -> Output {
    this_program().env("SUITE_CHILD", name).envs(variables.iter().copied()).output().unwrap()
}

/// As [`child`], for one that must succeed and print nothing on standard error.
#[track_caller]
pub fn quiet_child(name: &str, variables: &[(&str, &str)]) {
    let output = child(name, variables);
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success(), "{}", output.status);
}

fn has_gpu() -> bool {
    // SAFETY: this is `cuInit`'s signature. A library that fails it is unloaded again.
    ["libcuda.so", "libcuda.so.1", "nvcuda.dll"].iter().any(|name| unsafe {
        let Ok(library) = Library::new(*name) else { return false };
        let real = library.get::<*const ()>("sim_control").is_err();
        let works = real
            && library
                .get::<unsafe extern "system" fn(u32) -> u32>("cuInit")
                .is_ok_and(|f| f(0) == 0);
        if works {
            std::mem::forget(library);
        }
        works
    })
}

/// Returns whether there is any driver.
fn load_driver() -> bool {
    let path = match env::var("SUITE_DRIVER") {
        Ok(choice) if choice == "none" => return false,
        Ok(path) => path.into(),
        Err(_) if has_gpu() => return true,
        Err(_) if cfg!(target_os = "macos") => return false,
        Err(_) => super::stand_in::path(),
    };
    // SAFETY: the stand-in has no initialisers.
    STAND_IN.get_or_init(|| unsafe { Library::new(&path) }.expect("the stand-in loads"));
    true
}

/// Ends the process unless the result is dropped in time. `SUITE_DEADLINE` overrides the seconds.
fn watchdog(name: String) -> mpsc::Sender<()> {
    let slow = name.contains("soak") || name.contains("hundred_processes");
    let usual = if slow || on_stand_in() { 300 } else { 60 };
    let seconds = env::var("SUITE_DEADLINE").map_or(usual, |seconds| seconds.parse().unwrap());
    let (running, ended) = mpsc::channel();
    thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(seconds)) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            eprintln!("{name} hangs");
            std::process::abort();
        }
    });
    running
}

/// Runs a test on a thread of its own, so that it starts with no context and no caches.
fn supervise(test: Test) -> Result<(), libtest_mimic::Failed> {
    let _running = watchdog(test.name.clone());
    let objects = on_stand_in().then(|| {
        super::gate::prepare();
        sim("reset");
        sim("objects")
    });
    let thread = thread::Builder::new().name(test.name).spawn(test.body)?;
    let result = thread.join().map_err(|_| "it panicked".into());
    let leaks_allowed = LEAKS_ALLOWED.swap(false, SeqCst);
    if let Some(objects) = objects {
        sim("heal");
        super::context().synchronize()?;
        if result.is_ok() && !leaks_allowed {
            super::eventually("every driver object is freed", || sim("objects") <= objects);
        }
        assert_eq!(sim("violations"), 0, "the stand-in saw misuse");
    }
    result
}

/// Runs a test in a process of its own, which has its own stand-in, so that several can run at once.
fn isolate(name: &str) -> Result<(), libtest_mimic::Failed> {
    let output = this_program().env("SUITE_TEST", name).output()?;
    if output.status.success() {
        return Ok(());
    }
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    if env::var_os("SUITE_FAIL_FAST").is_some() {
        eprintln!("{name}: {errors}");
        std::process::abort();
    }
    Err(format!("{}\n{out}{errors}", output.status).into())
}

pub fn run(modules: &[fn() -> Vec<Test>]) -> ExitCode {
    if env::var_os("SUITE_CHILD").is_none() {
        // SAFETY: there is no other thread yet. With the default of 8 queues, streams share them,
        // and a gate on one stream can shut another.
        unsafe { env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
    if env::var_os("SUITE_FAIL_FAST").is_some() {
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            std::process::abort();
        }));
    }
    let has_driver = load_driver();
    let mut tests = modules.iter().flat_map(|tests| tests());
    if let Ok(name) = env::var("SUITE_CHILD") {
        (tests.find(|test| test.name.ends_with(&name)).unwrap().body)();
        return ExitCode::SUCCESS;
    }
    if let Ok(name) = env::var("SUITE_TEST") {
        supervise(tests.find(|test| test.name == name).unwrap()).unwrap();
        return ExitCode::SUCCESS;
    }
    let trials = tests.filter(|test| test.needs != [Needs::Child]).map(|test| {
        let lacking = test.needs.iter().find_map(|needs| needs.if_unmet(has_driver));
        let name = test.name.clone();
        let run = || if on_stand_in() { isolate(&test.name) } else { supervise(test) };
        Trial::test(name, run).with_ignored_flag(lacking.is_some()).with_kind(lacking.unwrap_or(""))
    });
    let mut arguments = Arguments::from_args();
    if !on_stand_in() {
        arguments.test_threads = Some(1);
    }
    if has_driver && !arguments.list {
        println!("driver: {}", super::context().name().unwrap());
    }
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
