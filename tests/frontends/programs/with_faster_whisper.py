from common import finish, voice
from faster_whisper.vad import get_vad_model

finish(lambda: [get_vad_model()(voice(512 * 300))])
