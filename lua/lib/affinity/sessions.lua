-- Where a session was last, and where the reply to a client's own request id came from.
-- An entry is: when it expires, the decoder, and the prefiller if there was one.
--include lib/clock
--include lib/affinity/recent
--include lib/config
--export recall_session, bind_session

local function recall_from(name, id)
  local expires, decode, prefill =
    string.match(read_recent(name, { id })[1] or '0 - ', '(%d+) (%S+) (%S*)')
  if tonumber(expires) > now() then
    return { decode = decode, prefill = prefill ~= '' and prefill or nil }
  end
end

-- The backends that a request wants to stay with, if Redis knows of any.
local function recall_session(request)
  return request.session and recall_from('sessions', request.session)
    or request.follows and recall_from('replies', request.follows)
end

local function bind_session(request, lease)
  for name, id in pairs({ sessions = request.session, replies = request.reply }) do
    local prefill = lease.prefill and lease.prefill.backend or request.wanted.prefill or ''
    local entry = whole(now() + config.session_ttl) .. ' ' .. lease.decode.backend .. ' ' .. prefill
    write_recent(name, { id, entry }, config.max_sessions)
  end
end
