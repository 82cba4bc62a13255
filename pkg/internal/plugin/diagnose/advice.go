package diagnose

import (
	"fmt"
	"regexp"
	"strings"
)

// harmless is a step that destroys no data. It is a format with a %s for each name.
type harmless string

// lastResort is a step that destroys something, and begins by saying so. It becomes advice only behind other advice.
type lastResort string

// advice is what a finding says to do, one thing a line. The zero value is none.
type advice struct{ text string }

func (s harmless) with(names ...string) advice { return advice{fill(string(s), names)} }

// or offers a last resort. No advice stays none, so that a last resort is never the only step.
func (a advice) or(s lastResort, names ...string) advice {
	if a.text == "" {
		return a
	}
	return a.and(advice{fill(string(s), names)})
}

func (a advice) and(next advice) advice { return advice{strings.TrimSpace(a.text + "\n" + next.text)} }

// before puts the way to keep data, if there is any at stake, ahead of advice that lets its deletion go on.
func (a advice) before(next advice) advice {
	if a.text == "" {
		return next
	}
	return a.or(endDeletion).and(next)
}

// protect makes every finding say first how to keep the data whose deletion is held up, until it is called off.
func (w *walk) protect(keep advice) (callOff func()) {
	outer := w.keep
	w.keep = keep
	return func() { w.keep = outer }
}

// findLastResort reports a protected deletion that only a destructive step gets going.
func (w *walk) findLastResort(code, why string, s lastResort, names ...string) {
	fix := w.keep.or(s, names...)
	defer w.protect(advice{})()
	w.find(Stuck, code, why, fix)
}

var plainWord = regexp.MustCompile(`^\w[\w.-]*$`)

// fill puts names into a step. One in a command is quoted for the shell, since a pod can call its claim anything.
func fill(format string, names []string) string {
	var text strings.Builder
	for i, part := range strings.Split(format, "%s") {
		text.WriteString(part)
		if i >= len(names) {
			continue
		}
		line := text.String()[strings.LastIndex(text.String(), "\n")+1:]
		name := strings.Join(strings.Fields(names[i]), " ")
		if strings.Contains(line, ": kubectl ") && !plainWord.MatchString(name) {
			name = fmt.Sprintf("'%s'", strings.ReplaceAll(name, "'", `'\''`))
		}
		text.WriteString(name)
	}
	return text.String()
}
