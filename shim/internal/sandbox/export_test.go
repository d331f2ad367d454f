package sandbox

// Sandbox returns the sandbox that the container is in.
func (c *Container) Sandbox() *Sandbox {
	return c.sandbox
}
