(
    cursor=0
    while echo "SCAN $cursor" >&3 && read -r cursor keys <&3; do
        for key in $keys; do
            [[ $key == order:* ]] || continue
            echo "GET $key" >&3
            read -r value <&3
            echo "$key=$value"
        done
        ((cursor != 0)) || break
    done
) 3<>/dev/tcp/127.0.0.1/7070 | sort >/app/dump.txt
