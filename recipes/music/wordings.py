"""The words that captions are made of. All are model-written.

Training puts captions together from the parts below. Validation and test have whole captions of
their own, so a score says how well a model reads sentences that it has never met.
"""


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.strip().replace("\n", "|").split("|")]


def _bullets(text: str) -> list[str]:
    return " ".join(["", *text.split()]).split(" - ")[1:]


# For each bin of tempo, a score's marking and the plain words.
MARKINGS = _split("Grave|Largo|Adagio|Andante|Moderato|Allegro|Vivace|Presto|Prestissimo")
PACES = [
    ["extremely slow", "glacial"], ["very slow"], ["slow"], ["relaxed", "leisurely", "unhurried"],
    ["moderate", "medium"], ["fast", "upbeat", "lively"], ["quick", "brisk", "rapid"],
    ["very fast"], ["extremely fast", "breakneck"],
]  # fmt: skip
TONICS = [
    ["C"], ["C#", "C sharp", "Db", "D flat"], ["D"], ["Eb", "E flat", "D#", "D sharp"], ["E"],
    ["F"], ["F#", "F sharp", "Gb", "G flat"], ["G"], ["Ab", "A flat", "G#", "G sharp"], ["A"],
    ["Bb", "B flat", "A#", "A sharp"], ["B"],
]  # fmt: skip
MODES = _split("major|minor|ionian|dorian|phrygian|lydian|mixolydian|aeolian|locrian")
METRE_NAMES = {"4/4": "common time", "2/2": "cut time", "3/4": "waltz time"}
# By program, where people's name is not General MIDI's. The drum kit is -1.
INSTRUMENTS = {
    -1: ["drums"], 0: ["piano"], 19: ["organ", "church organ"], 24: ["guitar", "acoustic guitar"],
    32: ["bass"], 40: ["violin", "fiddle"], 46: ["harp"], 48: ["strings"], 52: ["choir", "voices"],
    60: ["horn", "French horn"], 65: ["saxophone", "sax"],
}  # fmt: skip
MOODS = _split("""
    calm|dark|happy|sad|dreamy|playful|warm|dramatic|gentle|nostalgic|hopeful|tense|elegant|simple
    romantic|cheerful|solemn|melodic|cinematic|haunting|festive|tender|bold|wistful|charming|proud
""")
PIECES = _split("piece|tune|song|melody|track|composition|theme|instrumental|dance|sketch|number")

# Each fact as a sentence's subject, as a phrase in a longer sentence, and alone in a list.
SUBJECTS = {
    "key": _split("""
        the key is {key}|its key is {key}|the tonality is {key}|{key} is the key|it uses {key}
        the harmony centres on {key}|key: {key}|the scale is {key}|it never leaves {key}
    """),
    "metre": _split("""
        the time signature is {metre}|the metre is {metre}|the meter is {metre}|time: {metre}
        it has a {metre} beat|the rhythm follows {metre}|{metre} is the time signature
    """),
    "tempo": _split("""
        the tempo is {pace}|the pace is {pace}|the tempo is {marking}|it is {pace}|tempo: {bpm}
        it moves at {bpm} BPM|the speed is {bpm} beats per minute|it has a {pace} pulse
        the beat is {pace}|play it {pace}|it is marked {marking}|the tempo is about {bpm}
    """),
    "instruments": _split("""
        the music features {instruments}|it uses {instruments}|you hear {instruments}
        the instruments are {instruments}|{instruments} will play it|instruments: {instruments}
        the sound comes from {instruments}|{instruments} can be heard throughout
    """),
}
PHRASES = {
    "key": _split("in {key}|in the key of {key}|set in {key}|written in {key}|rooted in {key}"),
    "metre": _split("""
        in {metre}|in {metre} time|with a {metre} time signature|in a {metre} meter
        with a {metre} rhythm|counted in {metre}
    """),
    "tempo": _split("""
        at a {pace} tempo|at a {pace} pace|with a {pace} beat|at {bpm} BPM|at {bpm} bpm
        at {bpm} beats per minute|played {marking}|at a {pace} speed|at around {bpm} beats a minute
        at a {pace} tempo of {bpm}|with a {marking} tempo|kept {pace}
    """),
    "instruments": _split("""
        for {instruments}|played on {instruments}|featuring {instruments}|with {instruments}
        on {instruments}|performed by {instruments}|led by {instruments}|arranged for {instruments}
    """),
}
ALONE = {
    "key": ["{key}"],
    "metre": ["{metre}", "{metre} time"],
    "tempo": ["{pace}", "{pace}", "{bpm} BPM", "{marking}"],
    "instruments": ["{instruments}"],
}
OPENERS = _split("""
    a {piece}|a {mood} {piece}|it is|this {piece} is|the {piece} is|this is a {mood} {piece}|music
    write a {piece}|compose something {mood}|I want a {piece}|make it|give me a {mood} {piece}
    something|please create a short {piece}|a {mood} and {other_mood} {piece}|we need {mood} music
""")
REMARKS = _split("""
    the mood is {mood}|it feels {mood} and {other_mood}|it would suit a {mood} scene in a film
    the chords {chords} recur|the progression is {chords}|it evokes a {mood} atmosphere
    listen for the chords {chords}|a major theme is its {mood} character|nothing too complicated
    there are minor changes along the way|think of a {mood} evening|it is about a minute long
""")

HELD_OUT = {
    "val": _bullets("""
        - Could you do a {pace} {piece} in {key}? {instruments} would be nice, and {metre} please.
        - My {piece} should be {mood}: {instruments} only, {metre}, {key}, roughly {bpm} BPM.
        - Scored for {instruments}, the {piece} unfolds in {key} over a {pace} {metre} groove.
        - Take {instruments} through {chords}. Home is {key}, bars are {metre}, and the feel {pace}.
        - {key} {piece} at {bpm} to the minute. Bars of {metre}. Just {instruments}.
        - A {marking} movement in {key} and {metre} time, given to {instruments}.
        - Background for a {mood} video. Keep things {pace}, stick to {key} and {metre}, and bring
          in {instruments}.
        - With {instruments} at the front, a {mood} {key} {piece} rolls along in {metre}, {pace} all
          the way.
    """),
    "test": _bullets("""
        - Here's an idea: {instruments} playing something {pace} in {key}, with {metre} bars.
        - Looking for a {pace}, {mood} {piece}. It ought to be in {key} and {metre}, on
          {instruments}.
        - Carried by {instruments}, this {mood} {piece} sits in {key} and keeps a {pace} {metre}
          time.
        - Set the metronome to {bpm} and count {metre}. We're in {key}. Parts: {instruments}.
        - {instruments} / {key} / {metre} / {bpm} BPM
        - An old-fashioned {piece} in {metre}, {pace} and {mood}, that {instruments} can play in
          {key}.
        - The opening credits call for {instruments}. Go with {key}, a {metre} signature and a
          {pace} tempo.
        - {marking}, {metre}. A study in {key} intended for {instruments}.
        - Built on {chords}, the {key} {piece} has {instruments} moving through {metre} at a {pace}
          clip.
        - Can I get {instruments} doing a {metre} {piece}? {key} if possible, and {pace}.
        - A {mood} {key} {piece} showcasing {instruments}. Its {metre} measures pass at {bpm} beats
          each minute.
        - For my game's village level I'd like {pace} music in {key}, {metre} time, using
          {instruments}.
        - Despite a few borrowed chords ({chords}), it stays in {key}. Expect {instruments},
          {metre}, and a {pace} feel.
        - Imagine {instruments} in a {mood} room, running through a {pace} {metre} {piece} in the
          {key} scale.
        - Recorded with {instruments} at {bpm} bpm, the {piece} is a {mood} one in {key} with a
          meter of {metre}.
        - Nothing fancy, just {instruments}. Tempo {pace}, time signature {metre}, key {key}.
    """),
}
