// Package helper starts bulkhead's helper programs: bulkhead-gateway, bulkhead-wasm, bulkhead-engine, bulkhead-files and
// bulkhead-vmm. The gateway uses it in turn to start bulkhead-proxy.
//
// Every helper starts in the same order. The shim starts the program in new namespaces, records its PID, moves it into
// its cgroup, and only then sends it a config. A helper does nothing until it has read that config, and exits if the
// shim dies first. So no helper acts without a record that `delete` can find, or outside its cgroup.
//
// The work is split into three packages, so that each program links only what it needs:
//
//   - This package is the shim's side.
//   - Package ipc defines the messages, and is the helper's side. It imports only the standard library.
//   - Package jail drops a helper's privileges. The shim does not link it.
//
// Both sides import one declaration of the protocol:
//
//	var Protocol = ipc.Protocol[Config, Report]{Program: "bulkhead-example", Version: 1, Transport: ipc.Stdio}
//
// The shim's side:
//
//	process, err := helper.Start(Protocol, helper.Spec{
//		Namespaces: unix.CLONE_NEWNS | unix.CLONE_NEWPID,
//		Record:     func(id proc.Identity) error { return save(id) },
//		JoinCgroup: func(pid int) error { return cgroup.Join(manager, pid) },
//	})
//	if err != nil {
//		return err
//	}
//	defer process.Close()
//	if err := process.Configure(ctx, &Config{Root: dir}); err != nil {
//		return err
//	}
//	ready, err := process.Receive(ctx)
//	if err != nil {
//		return err
//	}
//	for report := range process.Reports() {
//		...
//	}
//
// The helper's side:
//
//	conn := Protocol.Connect()
//	config, err := conn.ReadConfig()
//	if err != nil {
//		conn.Fail(err)
//		return 1
//	}
//	confined := jail.Jail{Root: config.Root, Capabilities: []int{unix.CAP_CHOWN}, Syscalls: allowedSyscalls}
//	if err := confined.Enter(); err != nil {
//		conn.Fail(err)
//		return 1
//	}
//	err = conn.Report(Report{})
//
// For a helper that does one job and exits, use [Run].
//
// An upgrade replaces the programs on disk while shims keep running, so a shim may start a helper of another release.
// Package ipc has the rules that keep this working.
package helper
