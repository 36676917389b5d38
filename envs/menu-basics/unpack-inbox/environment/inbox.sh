deliver() {
    letters=()
    for n in 1 2 3; do
        ((SRANDOM % 2)) && letters+=("/srv/letters/$n") || letters+=("/srv/letters/$n.gz")
    done
}

peek() {
    case ${letters[0]} in
        "") echo "empty" ;;
        *.gz) echo "compressed" ;;
        *) echo "plain" ;;
    esac
}

take() {
    "$@" <"${letters[0]}" >>/app/read.txt 2>/dev/null
    letters=("${letters[@]:1}")
}
