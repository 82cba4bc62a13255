package place

import (
	"slices"
	"strings"
)

// Expands reports whether the driver that knows a parameter runs its value as a Go template.
func Expands(parameter string) bool {
	return slices.ContainsFunc(drivers[:], func(d driver) bool { return d.expands != "" && strings.HasPrefix(parameter, d.expands) })
}

// Quote returns what to put into a parameter's value so that the backend gets exactly this text.
func Quote(parameter, text string) string {
	if !Expands(parameter) {
		return text
	}
	// Every brace, since two texts side by side could otherwise open an action together.
	return strings.ReplaceAll(text, "{", `{{"{"}}`)
}
