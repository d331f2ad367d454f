package policy

import (
	"slices"
	"strings"
)

// This file decides which sandboxes may be saved and restored. The shim compares a restore with its checkpoint.

// allowCheckpoints reads a profile's key "checkpoints". A checkpoint has a root's files only if the backend keeps them
// itself, as it does for an ephemeral root.
func (d *decoder) allowCheckpoints(p *profile, checkpoints, rootfs *node) {
	p.Checkpoints = d.choice(checkpoints, "false", "true") == 1
	switch {
	case !p.Checkpoints || p.Ephemeral:
	case rootfs == nil:
		p.Ephemeral = true
		p.impliedEphemeral = true
	default:
		d.fail(checkpoints, "checkpoints needs an ephemeral root, whose files are saved with the sandbox; "+
			"set rootfs = 'ephemeral', or remove checkpoints")
	}
}

func (p *Policy) checkpointWarnings(warn warnFunc, prof *profile) {
	if !prof.Checkpoints {
		return
	}
	if prof.impliedEphemeral {
		warn(prof.line, "checkpoints makes the root of profile %s ephemeral, so its writes are discarded when a "+
			"container stops; set rootfs = 'ephemeral' to confirm that", prof.Name)
	}

	isolation := floorsOf(prof.Traits).isolation
	usable := slices.DeleteFunc(slices.Clone(prof.Backends), func(name string) bool {
		return p.backends[name].Isolation < isolation || p.backends[name].isEngine()
	})
	switch first := slices.IndexFunc(usable, func(name string) bool { return p.backends[name].Checkpoints }); {
	case first < 0:
		warn(prof.line, "no backend that profile %s can use saves checkpoints, as only gvisor does; "+
			"use gvisor, or remove checkpoints", prof.Name)
	case first > 0:
		warn(prof.line, "profile %s prefers %s, whose sandboxes cannot be saved; list %s first",
			prof.Name, usable[0], usable[first])
	}
}

// under returns the backend with the capabilities that it has in a profile.
func (c candidate) under(p *profile) candidate {
	c.Checkpoints = c.Checkpoints && p.Checkpoints
	return c
}

// CheckpointName returns the value of [AnnotationRestore], or "" if there is none.
func (r *Request) CheckpointName() string {
	return strings.TrimSpace(r.Spec.Annotations[AnnotationRestore])
}

func (r *Request) restores() bool { return r.RestoreDir != "" || r.CheckpointName() != "" }

func (a *admission) requireCheckpoints(c candidate) string {
	// In a profile without checkpoints, checkRestore gives a better fix.
	if a.restores() && a.profile.Checkpoints && !c.Checkpoints {
		return "it cannot restore a checkpoint; start the container from its image"
	}
	return ""
}

func (a *admission) checkRestore() {
	name := a.CheckpointName()
	switch {
	case !a.restores():
	case !a.profile.Checkpoints && a.RestoreDir != "":
		a.refuse("checkpoint", "profile %s does not allow a restore from %s; start the container from its image, "+
			"or set checkpoints = true in that profile", a.profile.Name, a.RestoreDir)
	case !a.profile.Checkpoints:
		a.refuse("checkpoint", "profile %s does not allow %s=%s; remove the annotation, "+
			"or set checkpoints = true in that profile", a.profile.Name, AnnotationRestore, name)
	case a.RestoreDir != "" && a.PodID() != "":
		a.refuse("checkpoint", "a container of a pod cannot be restored from %s; set %s on the pod",
			a.RestoreDir, AnnotationRestore)
	case a.Pod != nil && a.Pod.request != nil && a.Pod.request.CheckpointName() != name:
		a.refuse("pod.mismatch", "this container asks for checkpoint %s and its pod does not; set %s=%[1]s on the pod",
			name, AnnotationRestore)
	case a.Pod == nil && a.process.Terminal:
		a.refuse("checkpoint.unsupported", "a terminal cannot be restored; start the container without one, "+
			"and exec a shell in it")
	}
}

// AdmitCheckpoint decides whether the container may be saved. No profile can waive its violations.
func (p *Plan) AdmitCheckpoint() Verdict {
	var verdict Verdict
	a := p.Decision().followUp(&verdict)
	switch {
	case !p.Settings.Checkpoints:
		a.refuse("checkpoint", "profile %s did not allow checkpoints when %s started; "+
			"set checkpoints = true in that profile, and start the container again on gvisor", p.Profile, a.ID)
	case !p.Capabilities.Checkpoints:
		a.refuse("checkpoint", "%s runs on %s, which cannot save a sandbox; start it again on gvisor", a.ID, p.Backend.Name)
	default:
		a.checkRestorable()
	}
	return verdict
}

// checkRestorable refuses a container that has state in the host's kernel, where no checkpoint reaches.
func (a *admission) checkRestorable() {
	refuse := func(what, fix string) {
		a.refuse("checkpoint.unsupported", "%s has %s, which cannot be restored; start it again %s", a.ID, what, fix)
	}
	spec := a.decision.Spec
	if spec.Process.Terminal {
		refuse("a terminal", "without one, and exec a shell in it")
	}
	if a.decision.GPU {
		refuse("access to a GPU", "in a profile without gpu")
	} else if i := slices.IndexFunc(spec.Linux.Devices, isHostDevice); i >= 0 {
		refuse("the host's device "+spec.Linux.Devices[i].Path, "without that")
	}
	if a.decision.HostNetwork {
		refuse("the host's network", "with a network of its own")
	}
	if a.isPause() && hasUserNamespace(spec) {
		refuse("a user namespace whose IDs differ in each pod", "without hostUsers: false")
	}
	if key := a.decision.Capabilities.HostSocketsAnnotation; key != "" && spec.Annotations[key] != "" {
		refuse("access to the host's sockets", "without "+key)
	}
}
