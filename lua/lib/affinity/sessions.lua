-- Where a session was last, and where the reply to a client's own request id came from.
-- An entry is: when it expires, the decoder, the prefiller if there was one, and their ranks.
--include lib/clock
--include lib/affinity/recent
--include lib/config
--export recall_session, bind_session

local function recall_from(name, id)
  local expires, decode, prefill, decode_rank, prefill_rank =
    string.match(id and read_recent(name, { id })[1] or '0 - ', '(%d+) (%S+) (%S*) ?(%d*) ?(%d*)')
  if expires ~= '0' and tonumber(expires) > now() then
    return {
      backends = { decode = decode, prefill = prefill ~= '' and prefill or nil },
      ranks = { decode = tonumber(decode_rank), prefill = tonumber(prefill_rank) },
    }
  end
end

-- Has a request want the backends that it was on before, if Redis knows of any.
local function recall_session(request)
  local known = (request.session or request.follows)
    and (recall_from('sessions', request.session) or recall_from('replies', request.follows))
  if known then
    request.wanted, request.wanted_ranks = known.backends, known.ranks
  end
end

local function bind_session(request, lease)
  local prefill = lease.prefill or { backend = request.wanted.prefill, rank = request.wanted_ranks.prefill }
  for name, id in pairs({ sessions = request.session, replies = request.reply }) do
    local entry = whole(now() + config.session_ttl) .. ' ' .. lease.decode.backend .. ' ' .. (prefill.backend or '')
    if lease.decode.rank or prefill.rank then
      entry = entry .. ' ' .. (lease.decode.rank or '') .. ' ' .. (prefill.rank or '')
    end
    write_recent(name, { id, entry }, config.max_sessions)
  end
end
