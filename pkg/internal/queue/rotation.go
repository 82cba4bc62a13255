package queue

// Rotation is a first-in, first-out line per group, in which the groups take
// turns. The zero value is empty. It is not safe for concurrent use.
type Rotation[T comparable] struct {
	lines map[string][]T
	order []string
	size  int
}

// Len is the number of values in all groups.
func (r *Rotation[T]) Len() int { return r.size }

// Push adds a value at the end of its group's line.
func (r *Rotation[T]) Push(group string, value T) {
	if r.lines == nil {
		r.lines = map[string][]T{}
	}
	if len(r.lines[group]) == 0 {
		r.order = append(r.order, group)
	}
	r.lines[group] = append(r.lines[group], value)
	r.size++
}

// Pop removes the first value of the group whose turn it is. The rotation must not be empty.
func (r *Rotation[T]) Pop() T {
	group := r.order[0]
	r.order = r.order[1:]
	line := r.lines[group]
	if len(line) > 1 {
		r.lines[group] = line[1:]
		r.order = append(r.order, group)
	} else {
		delete(r.lines, group)
	}
	r.size--
	return line[0]
}
