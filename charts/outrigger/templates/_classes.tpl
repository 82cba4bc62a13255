{{- /*
These check a class's csi-outrigger.io/ keys as the sidecar does, since a mistake there would block the class's claims.
Each gives what is wrong, or nothing. test/chart/testdata/class-keys.yaml keeps the two in agreement.
*/ -}}

{{- /* One line for each mistake of a class. The argument is a list: the kind, the class, and the keys that its kind has. */ -}}
{{- define "outrigger.classMistakes" -}}
{{- $kind := index . 0 -}}
{{- $class := index . 1 -}}
{{- $known := index . 2 -}}
{{- $prefix := "csi-outrigger.io/" -}}
{{- /* An annotation beats a parameter. */ -}}
{{- $keys := dict -}}
{{- range $from := list $class.parameters $class.annotations -}}
  {{- range $key, $value := $from -}}
    {{- $_ := set $keys $key (toString $value) -}}
  {{- end -}}
{{- end -}}
{{- range $key, $value := $keys -}}
  {{- if hasPrefix $prefix $key -}}
    {{- $name := trimPrefix $prefix $key -}}
    {{- $mistake := printf "unknown key; a %s has %s" $kind (join ", " $known) -}}
    {{- if has (regexReplaceAll `^(param|mutable)\..*` $name "${1}.NAME") $known -}}
      {{- $mistake = include "outrigger.keyMistake" (list $name $value) -}}
    {{- end -}}
    {{- with $mistake -}}
      {{- printf "\n%s %s: %s: %s" $kind $class.name $key . -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $key := concat (keys $keys) (keys ($class.labels | default dict)) | sortAlpha -}}
  {{- $name := base (lower $key) -}}
  {{- if and (contains "outrigger" (dir (lower $key))) (has $name $known) (not (hasKey $keys (print $prefix $name))) -}}
    {{- printf "\n%s %s: %s has no effect; did you mean the annotation %s%s?" $kind $class.name $key $prefix $name -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- /* The argument is a list: a known key without its prefix, and its value. */ -}}
{{- define "outrigger.keyMistake" -}}
{{- $name := index . 0 -}}
{{- $value := trim (index . 1) -}}
{{- if eq $name "delete-after" -}}
  {{- include "outrigger.durationMistake" $value -}}
{{- else if eq $name "trash-limit" -}}
  {{- if not (regexMatch `^(\+?\d*\.?\d*|-0*\.?0*)([KMGTPE]i|[numkMGTPE]|[eE][-+]?\d+)?$` $value) -}}
    {{- quote $value }} is not a size such as 500Gi
  {{- end -}}
{{- else if eq $name "recover" -}}
  {{- if not (has (lower $value) (list "" "auto" "retain" "delete")) -}}
    {{- quote $value }} is none of "auto", "retain" and "delete"
  {{- end -}}
{{- else if has $name (list "provisioning" "place-with-source") -}}
  {{- if not (regexMatch `^([01tfTF]|true|True|TRUE|false|False|FALSE)$` $value) -}}
    {{- quote $value }} is neither "true" nor "false"
  {{- end -}}
{{- else if eq $name "zones" -}}
  {{- if not (regexMatch `^[^\s,]+(\s*,\s*[^\s,]+)*$` $value) -}}
    {{- quote $value }} is not a comma list such as "a, b"
  {{- end -}}
{{- else if eq $name "zone-key" -}}
  {{- $label := `[a-z0-9]([-a-z0-9]*[a-z0-9])?` -}}
  {{- $form := printf `^(%s(\.%s)*/)?[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$` $label $label -}}
  {{- if or (not (regexMatch $form $value)) (gt (len (dir $value)) 253) -}}
    {{- quote $value }} is not a label key
  {{- end -}}
{{- else if has $name (list "pv-labels" "pv-annotations") -}}
  {{- if not (regexMatch `^(([^\s,*]+\*?|\*)(\s*,\s*([^\s,*]+\*?|\*))*)?$` $value) -}}
    {{- quote $value }} is not a comma list of keys, each of which may end in *
  {{- end -}}
{{- else if has $name (list "param." "mutable.") -}}
  the parameter has no name
{{- else if regexMatch `^(param|mutable)\.(csi\.storage\.k8s\.io|csi-outrigger\.io)/` $name -}}
  a template cannot set csi.storage.k8s.io/ or csi-outrigger.io/ keys
{{- else -}}
  {{- include "outrigger.templateMistake" $value -}}
{{- end -}}
{{- end -}}

{{- /* Go's durations, with whole days allowed in front. */ -}}
{{- define "outrigger.durationMistake" -}}
{{- $hasForm := and . (regexMatch `^(\d+d)?([-+]?(0|((\d+\.?\d*|\.\d+)(ns|us|µs|μs|ms|s|m|h))+))?$` .) -}}
{{- $days := regexFind `^\d+d` . | trimSuffix "d" | float64 -}}
{{- $rest := regexReplaceAll `^\d+d` . "" -}}
{{- $isNegative := regexMatch `^-.*[1-9]` $rest -}}
{{- /* dateModify leaves a date as it is if the duration is too long for Go. */ -}}
{{- $start := now -}}
{{- $fits := (dateModify (printf "%s%dh1ns" (trimPrefix "-" $rest) (mul $days 24)) $start).After $start -}}
{{- if or (not $hasForm) $isNegative (gt $days 65535.0) (not $fits) -}}
  {{- quote . }} is not a duration such as 90m, 72h or 7d
{{- end -}}
{{- end -}}

{{- /* It takes out every token and every "$${". No "${" may be left. */ -}}
{{- define "outrigger.templateMistake" -}}
{{- $plain := `pvc\.name|pvc\.namespace|pv\.name|class\.name` -}}
{{- $keyed := `(pvc|namespace)\.(labels|annotations)\['((:*[^'\[\] }:-]|-)+:*|:+)'\]` -}}
{{- $default := `:-(\$*[^}${]|\{)*\$*` -}}
{{- $rest := regexReplaceAll (printf `\$\$\{|\$\{(%s|%s)(%s)?\}` $plain $keyed $default) . " " -}}
{{- with regexFind `\$\{[^}]*\}?` $rest -}}
  {{- quote . }} is not a token such as ${pvc.name} or ${pvc.labels['key']:-default}
{{- end -}}
{{- end -}}
