package gateway

import "os"

// sysctl is a network sysctl and its value. The name is a path relative to /proc/sys/net.
type sysctl struct {
	name, value string
}

// setSysctls sets values in the calling thread's network namespace, and stops at the first error.
func setSysctls(settings ...sysctl) error {
	for _, setting := range settings {
		if err := os.WriteFile("/proc/sys/net/"+setting.name, []byte(setting.value), 0); err != nil {
			return err
		}
	}
	return nil
}
